"""Images built on demand, one cached step at a time, from the recipes in `images/`."""
