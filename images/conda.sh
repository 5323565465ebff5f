# Unprivileged. Installs in the folder $1 the conda-forge packages named by the other arguments.
python - "$@" <<'END'
import asyncio, os, sys
import rattler

async def main():
    found = await rattler.solve(
        [os.environ.get("CONDA_FORGE", "conda-forge")],
        sys.argv[2:],
        gateway=rattler.Gateway(cache_dir="/tmp/conda"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(found, sys.argv[1], cache_dir="/tmp/conda", show_progress=False)

asyncio.run(main())
os._exit(0)  # Its threads can crash an interpreter that shuts down.
END
rm -rf /tmp/conda "$1/share/doc" "$1/share/man" "$1/include/node"
