# Unprivileged. Runs each argument as a command in the task's folder.
cd /opt/task
for command; do
    echo "+ $command"
    bash -c "$command"
done
