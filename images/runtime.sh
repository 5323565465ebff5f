# Root. Installs coral's own code, last so that a new version reuses every step before it.
# $1 and $2 are the sandbox's uid and gid: many programs fail for a user who has no name.
# An earlier step may have left files of another version.
find /opt/coral/lib -type f | grep -vxFf /opt/coral/library.txt | xargs rm -f
/opt/coral/python -I -S -m compileall -q -f --invalidation-mode unchecked-hash /opt/coral/lib
/opt/coral/python -I -S -c 'import sys; sys.path.insert(0, "/opt/coral/lib"); from coral.sandbox import launch; launch.gather()'
cp /opt/coral/lib/coral/sandbox/agent/client.py /opt/coral/bin/coral
sed -i "/^[^:]*:[^:]*:$1:/d" /etc/passwd
echo "coral:x:$1:$2::/home/coral:/bin/bash" >> /etc/passwd
grep -q "^[^:]*:[^:]*:$2:" /etc/group || echo "coral:x:$2:" >> /etc/group
# An agent has no network, so what it would install by habit goes through the host.
cat > /opt/coral/bin/uv <<'END'
#!/bin/sh
case "${CORAL_AGENT_ID:+agent} $1 $2" in
"agent pip install") shift 2; exec coral add "$@" ;;
"agent add "*) shift; coral add "$@" && exec /opt/tools/bin/uv add --frozen --quiet "$@" ;;
*" sync "*) echo "The environment is ready. Add a package with: coral add NAME" >&2 ;;
*) exec /opt/tools/bin/uv "$@" ;;
esac
END
cat > /opt/coral/bin/pip <<'END'
#!/bin/sh
[ "${CORAL_AGENT_ID:+agent} $1" = "agent install" ] && shift && exec coral add "$@"
exec /opt/env/bin/python -m pip "$@"
END
printf '#!/bin/sh\necho "coral: a sandbox has no Docker engine." >&2\nexit 125\n' > /opt/coral/bin/docker
chmod 755 /opt/coral/bin/*
# What a result's provenance lists. It is read from names alone, so that no package's code runs as root.
{
    sed -n 's/^version = /python /p' /opt/env/pyvenv.cfg
    ls /opt/env/lib/*/site-packages | sed -n 's/^\([^-]*\)-\(.*\)\.dist-info$/pip:\1 \2/p'
    dpkg-query --show --showformat 'apt:${Package} ${Version}\n' 2> /dev/null || true
} > /opt/coral/packages.txt
