# Unprivileged. Installs the wheels named by the arguments in /opt/setup/added, less what the image has.
mkdir /opt/setup/added
python -m pip install --only-binary :all: --no-warn-script-location --prefix /opt/setup/added -- "$@"
for site in /opt/setup/added/lib/*/site-packages; do
    [ ! -d "$site" ] || mv "$site" /opt/setup/added/site
done
