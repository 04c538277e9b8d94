# Sourced by `apk` and `check`. It installs the tools once, into build/android or as Debian's packages.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root="$(dirname "$PWD")"
out="$root/build/android"
tools="$out/tools"
sdk="$out/sdk"
python="$root/.venv/bin/python"

engine_version="$(sed -n 's/^litertlm = "\(.*\)"/\1/p' gradle/libs.versions.toml)"
conda_packages=(kotlin=2.3.20 ktlint=1.8.0 openjdk=21)
debian_packages=(
    aapt android-framework-res android-libnativehelper-dev apksigner clang dexdump junit4 libgoogle-gson-java
    libproguard-java lld xz-utils zip zipalign
)

# What to do without the tools: `check` skips, except in CI.
unavailable() {
    echo "$1" >&2
    [[ "${CI:-}" == true || "${may_skip:-}" != true ]] && exit 1
    echo "The Android checks are skipped." >&2
    exit 0
}

install_debian_packages() {
    grep -qsx VERSION_CODENAME=bookworm /etc/os-release || unavailable "Without the Android SDK, the build needs Debian 12."
    local states
    states="$(dpkg-query --show --showformat '${db:Status-Status}\n' "${debian_packages[@]}" 2> /dev/null || true)"
    [[ "$(grep -cx installed <<< "$states")" == "${#debian_packages[@]}" ]] && return
    [[ "$EUID" == 0 ]] || unavailable "The Android build needs: sudo apt-get install ${debian_packages[*]}"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${debian_packages[@]}" > /dev/null
}

install_kotlin() {
    [[ "$(cat "$tools/.ready" 2> /dev/null)" == "${conda_packages[*]}" ]] && return
    local installer
    installer="$(command -v micromamba || command -v mamba || command -v conda || true)"
    [[ -n "$installer" ]] || unavailable "The Android build needs micromamba, mamba or conda."
    rm -rf "$tools"
    "$installer" create --yes --quiet --prefix "$tools" --channel conda-forge "${conda_packages[@]}"
    echo "${conda_packages[*]}" > "$tools/.ready"
}

# What stands in for the SDK: Debian 11's dx, the list of Android 10's API from Debian 12's source, and the engine.
install_sdk() {
    [[ "$(cat "$sdk/.ready" 2> /dev/null)" == "$engine_version" ]] && return
    rm -rf "$sdk"
    mkdir -p "$sdk"/downloads/lists/partial
    (
        cd "$sdk/downloads"
        local mirror keyring=/usr/share/keyrings/debian-archive-keyring.gpg
        # shellcheck disable=SC2016
        mirror="$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)"
        printf '%s\n' "deb [signed-by=$keyring] $mirror bullseye main" "deb-src [signed-by=$keyring] $mirror bookworm main" > sources.list
        local apt=(
            apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
            -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)"
        )
        "${apt[@]}" update
        "${apt[@]}" download dalvik-exchange
        "${apt[@]}" source --download-only android-platform-frameworks-base > /dev/null
        dpkg --extract dalvik-exchange_*.deb dx
        cp dx/usr/share/java/com.android.dx.jar ../dx.jar
        tar --extract --file android-platform-frameworks-base_10.*.orig.tar.xz --to-stdout api/current.txt > ../api.txt
        "$python" -m pip install --quiet --no-deps --only-binary :all: --platform android_23_arm64_v8a --target engine \
            "litert-lm-api==$engine_version"
        mv engine/litert_lm/liblitert-lm.so ..
    )
    rm -r "$sdk/downloads"
    echo "$engine_version" > "$sdk/.ready"
}

# compile_bridge FOLDER FLAGS...: beside the engine's library in that folder, which must have all that the bridge calls.
compile_bridge() {
    clang "${@:2}" -O2 -Wall -Werror -shared -fPIC -ffreestanding -nostdlib -fuse-ld=lld -I /usr/include/android/nativehelper \
        -Wl,--no-undefined,-soname,libedgelm_bridge.so -L "$1" -llitert-lm -o "$1/libedgelm_bridge.so" bridge/bridge.c
}

install_debian_packages
install_kotlin
install_sdk
export CONDA_PREFIX="$tools" JAVA_HOME="$tools/lib/jvm" PATH="$tools/bin:$PATH" LC_ALL=C.UTF-8
kotlin_lib="$tools/libexec/kotlin/lib"
