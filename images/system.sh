# Root. Prepares a base image for coral. $1 is the uid that runs set-up steps.
python=$(command -v python3) && "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 10))' &&
    command -v git bash > /dev/null || {
    echo "The image needs Python 3.10 or later with its venv module, Git and Bash."
    exit 1
}
mkdir -p /opt/coral/bin /coral/public /coral/private
ln -sf "$("$python" -c 'import os, sys; print(os.path.realpath(sys.executable))')" /opt/coral/python
for folder in /opt/env /opt/harness /opt/setup /opt/task /opt/tools /workspace /home/coral; do
    mkdir -p $folder
    chown "$1:$1" $folder
done

# The root is read-only at run time, so Python could never cache its bytecode later.
"$python" -m compileall -q -x '/(test|idlelib|site-packages|dist-packages)/' \
    "$("$python" -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" > /dev/null || true

# The scope's store belongs to the operator, who may not be the sandbox's user.
git config --system safe.directory '*'
