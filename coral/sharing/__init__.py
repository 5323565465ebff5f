"""Notes and skills, as the host reads them: hostile files, in folders that agents may be changing."""
