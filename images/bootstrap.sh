# Root. Turns unpacked Debian packages, whose archives lie in /debs, into an installed system.
export DEBIAN_FRONTEND=noninteractive
touch /var/lib/dpkg/status
printf 'path-exclude /usr/share/%s/*\n' doc info locale man > /etc/dpkg/dpkg.cfg.d/slim
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d

# Every other package's scripts assume users, groups and an awk.
ln -s mawk /usr/bin/awk
dpkg --force-depends --force-unsafe-io --install /debs/base-passwd_*
dpkg --force-depends --force-unsafe-io --install /debs/base-files_*
rm /usr/bin/awk
dpkg --force-depends --force-unsafe-io --unpack /debs/*.deb
dpkg --force-depends --configure --pending
rm -r /debs
