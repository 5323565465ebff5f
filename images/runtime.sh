# Root. Installs coral's own code, last so that a new version reuses every step before it.
# $1 and $2 are the sandbox's uid and gid: many programs fail for a user who has no name.
/opt/coral/python -I -S -m compileall -q -f --invalidation-mode unchecked-hash /opt/coral/lib
cp /opt/coral/lib/coral/sandbox/agent/client.py /opt/coral/bin/coral
chmod 755 /opt/coral/bin/coral
sed -i "/^[^:]*:[^:]*:$1:/d" /etc/passwd
echo "coral:x:$1:$2::/home/coral:/bin/bash" >> /etc/passwd
grep -q "^[^:]*:[^:]*:$2:" /etc/group || echo "coral:x:$2:" >> /etc/group
