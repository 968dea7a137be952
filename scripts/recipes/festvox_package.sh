# Sourced by the recipes on festvox-ru. `unpack_festvox OUT PACKAGE` fetches Debian's package unless PACKAGE exists.
unpack_festvox() {
    [ ! -d "$2" ] || return 0
    mkdir -p "$1"
    (cd "$1" && apt-get download festvox-ru)
    dpkg-deb -x "$1"/festvox-ru_*.deb "$2"
}
