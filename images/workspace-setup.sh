# Unprivileged. Runs each argument as a command in the seed, and keeps the files that they add to it.
cd /workspace
listing() { git --git-dir=/tmp/seed.git --work-tree=. "$@"; }
git init --quiet --bare /tmp/seed.git
listing add --all --force --intent-to-add

for command; do
    echo "+ $command"
    bash -c "$command"
done

# A mount hides /workspace at run time, so these are copied into each checkout from here.
listing ls-files -z --others --directory --no-empty-directory --exclude=__pycache__ > /opt/setup/files.list
if [ -s /opt/setup/files.list ]; then
    mkdir /opt/setup/files
    tar --create --null --files-from /opt/setup/files.list | tar --extract --directory /opt/setup/files
fi
chmod -R u+w /workspace
find /workspace /tmp/seed.git -mindepth 1 -delete
chmod -R a+rX /opt/setup
