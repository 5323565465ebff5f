# Unprivileged. Makes the Python environment that a task's packages go into.
# $1 is coral's version, and $2 the Python to make it from.
"$2" -m venv --clear --system-site-packages /opt/env
site=$(/opt/env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# Grader packages depend on `coral`. The project of that name on the public index is someone else's.
mkdir -p "$site/coral-$1.dist-info"
printf 'Metadata-Version: 2.1\nName: coral\nVersion: %s\n' "$1" > "$site/coral-$1.dist-info/METADATA"
touch "$site/coral-$1.dist-info/RECORD"
cat > "$site/coral.pth" <<'END'
/opt/coral/lib
import os, site, sys; p = "/dev/shm/coral-packages/site"; os.path.isdir(p) and (sys.path.insert(3, p), site.addsitedir(p))
END
[ -x /opt/tools/bin/uv ] && exit
/opt/env/bin/python -m pip install --quiet --target /opt/tools/uv uv
mkdir /opt/tools/bin
cat > /opt/tools/bin/uv <<'END'
#!/bin/sh
# There is one environment, and it holds more than the project's own packages.
case $1 in
sync) shift; exec /opt/tools/uv/bin/uv sync --inexact "$@" ;;
venv) [ -e .venv ] || ln -s /opt/env .venv ;;
*) exec /opt/tools/uv/bin/uv "$@" ;;
esac
END
chmod +x /opt/tools/bin/uv
