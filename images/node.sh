# Unprivileged. Installs the conda-forge packages named by the arguments in /opt/harness/node.
python - "$@" <<'END'
import asyncio, os, sys
import rattler

async def main():
    found = await rattler.solve(
        [os.environ.get("CONDA_FORGE", "conda-forge")],
        sys.argv[1:],
        gateway=rattler.Gateway(cache_dir="/tmp/conda"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(found, "/opt/harness/node", cache_dir="/tmp/conda", show_progress=False)

asyncio.run(main())
os._exit(0)  # Its threads can crash an interpreter that shuts down.
END
rm -rf /tmp/conda /opt/harness/node/include /opt/harness/node/share
