"""A container, as enroot makes one: a user namespace, its own root and /tmp, and no LD_PRELOAD."""

# It needs an empty folder `root` beside it, and sees the working directory.
CONTAINER = """#!/bin/sh -e
[ "$INSIDE" ] || INSIDE=1 exec unshare --map-current-user --keep-caps --mount "$0" "$@"
root=$(dirname "$0")/root
mount -t tmpfs image "$root"
for each in /*; do
    if [ -L "$each" ]; then cp -P "$each" "$root"
    elif [ -d "$each" ]; then mkdir "$root$each"; [ "$each" = /tmp ] || mount --rbind "$each" "$root$each"
    fi
done
mkdir -p "$root$PWD"
mount --rbind "$PWD" "$root$PWD"
exec env -u LD_PRELOAD TMPDIR=/tmp unshare --root "$root" --wd "$PWD" setpriv --ambient-caps -all "$@"
"""
