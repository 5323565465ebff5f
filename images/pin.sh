# Unprivileged. Brings Python packages to exact versions. A name with no version is removed.
for pin; do
    case $pin in
    *==*) wanted="${wanted-} $pin" ;;
    *) uv pip uninstall -- "$pin" ;;
    esac
done
[ -z "${wanted-}" ] || uv pip install --no-deps -- $wanted
