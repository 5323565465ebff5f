# Unprivileged. Installs an agent CLI in /opt/harness: $1 is its kind of source, $2 its package, $3 its command.
here=/opt/harness
case $1 in
pip) uv pip install --no-deps --target $here -- "$2" ;;
npm) PATH=$here/node/bin:$PATH npm install --prefix $here --cache /tmp/npm --ignore-scripts --no-audit -- "$2" ;;
url)
    curl --fail --silent --show-error --location --output /tmp/package "$2"
    tar --extract --file /tmp/package --strip-components 1 --no-same-owner --directory $here
    ;;
esac
printf '#!/bin/sh\nhere=%s\nexport PATH=$PATH:$here/bin:$here/node/bin\nexec %s "$@"\n' $here "$3" > $here/run
chmod +x $here/run
chmod -R a+rX $here
$here/run --version
