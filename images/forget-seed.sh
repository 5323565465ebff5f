# Unprivileged. An editable install of the seed would let a commit run code in every Python that the grader starts.
cd "$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
for file in $(grep -ls /workspace -- *.pth *editable*.py); do
    case $file in *.py) grep -ls "${file%.py}" -- *.pth | xargs -r rm ;; esac
    rm -f "$file"
done
