# Unprivileged. Runs each argument as a command in the seed, and keeps the files that they add or change.
cd /workspace
listing() { git --git-dir=/tmp/seed.git --work-tree=. "$@"; }
git init --quiet --bare /tmp/seed.git
listing add --all --force
for command; do
    echo "+ $command"
    bash -c "$command"
done
# A mount hides /workspace at run time, so these are copied into each checkout from here.
added="ls-files -z --others --directory --no-empty-directory --exclude=__pycache__"
{ listing $added; listing diff -z --name-only --diff-filter=MT; } > /opt/setup/kept.list
listing $added --exclude-standard > /opt/setup/files.list
if [ -s /opt/setup/kept.list ]; then
    mkdir /opt/setup/files
    tar --create --null --files-from /opt/setup/kept.list | tar --extract --directory /opt/setup/files
fi
chmod -R u+w /workspace
find /workspace /tmp/seed.git -mindepth 1 -delete
chmod -R a+rX /opt/setup
