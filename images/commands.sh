# Unprivileged. Runs each argument as a command. What they leave in /opt/setup and /opt/env is kept.
cd /opt/setup
for command; do
    echo "+ $command"
    bash -c "$command"
done
chmod -R a+rX /opt/setup
