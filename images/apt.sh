# Root. Installs the Debian packages named by the arguments, from APT_SOURCES if that is set.
export DEBIAN_FRONTEND=noninteractive
options="-o Acquire::http::Pipeline-Depth=0 -o Acquire::https::CaInfo=/opt/coral/ca.pem -o Acquire::Retries=2"
if [ -n "${APT_SOURCES-}" ]; then
    echo "$APT_SOURCES" > /tmp/sources.list
    options="$options -o Dir::Etc::SourceList=/tmp/sources.list -o Dir::Etc::SourceParts=/dev/null"
fi
apt-get $options -q update --error-on=any
apt-get $options -q --yes --no-install-recommends --allow-downgrades install -- "$@"
apt-get clean
rm -rf /var/lib/apt/lists/* /tmp/sources.list
