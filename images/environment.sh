# Unprivileged. Makes the Python environment that a task's packages go into. $1 is coral's version.
/opt/coral/python -m venv --system-site-packages /opt/env
pip install --quiet uv

# Grader packages depend on `coral`. The project of that name on the public index is someone else's.
site=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
mkdir -p "$site/coral-$1.dist-info"
printf 'Metadata-Version: 2.1\nName: coral\nVersion: %s\n' "$1" > "$site/coral-$1.dist-info/METADATA"
touch "$site/coral-$1.dist-info/RECORD"
echo /opt/coral/lib > "$site/coral.pth"
