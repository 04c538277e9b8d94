"""The APK that `tools/apk` has just built, and the check that its dex passed."""

import re
import subprocess
import zipfile
from pathlib import Path

import pytest
from check_dex import find_problems

OUT = Path(__file__).parents[2] / "build/android"
APK = OUT / "edge-lm-demo.apk"
# The libraries that Android lets every app link to.
PLATFORM = {"libandroid", "libc", "libdl", "libEGL", "libGLESv2", "libGLESv3", "liblog", "libm", "libz"}
TOO_NEW = """
import java.nio.ByteBuffer;
import java.util.function.Supplier;

class TooNew {
    boolean method(String text) { return text.isBlank(); }
    Object type(Object value) { return (java.awt.Color) value; }
    Object result(ByteBuffer buffer) { return buffer.flip(); }
    Supplier<String> lambda() { return () -> ""; }
    int inherited(java.util.Stack<String> stack) { return stack.size(); }
}
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("apk")
    with zipfile.ZipFile(APK) as apk:
        apk.extractall(folder)
    return folder


def test_the_check_finds_what_android_10_lacks(tmp_path):
    (tmp_path / "TooNew.java").write_text(TOO_NEW)
    run("javac", "--release", "11", "-d", tmp_path, tmp_path / "TooNew.java")
    compiled = tmp_path / "TooNew.class"
    code = compiled.read_bytes()
    compiled.write_bytes(code[:7] + bytes([52]) + code[8:])  # as Java 8, the last that dx reads
    dx = ["java", "-classpath", OUT / "sdk/dx.jar", "com.android.dx.command.Main", "--dex", "--no-strict"]
    run(*dx, "--min-sdk-version", "29", "--output", tmp_path / "classes.dex", compiled)
    assert find_problems(OUT / "sdk/api.txt", tmp_path / "classes.dex") == [
        "LTooNew; has an invoke-custom, and Android has none of javac's bootstrap methods",
        "LTooNew; uses Ljava/awt/Color;",
        "LTooNew; uses Ljava/lang/String;.isBlank:()Z",
        "LTooNew; uses Ljava/nio/ByteBuffer;.flip:()Ljava/nio/ByteBuffer;",
    ]


def test_the_manifest_names_classes_of_the_dex_and_asks_for_no_network(files):
    manifest = run("aapt2", "dump", "xmltree", "--file", "AndroidManifest.xml", APK)
    dex = (files / "classes.dex").read_bytes()
    named = re.findall(r'name\(\w+\)="\.(\w+)"', manifest)
    assert [name for name in named if f"Ledgelm/demo/{name};".encode() in dex] == ["DemoApplication", "ChatActivity"]
    assert re.findall(r'name\(\w+\)="android\.permission\.(\w+)"', manifest) == ["RECORD_AUDIO"]
    assert manifest.count("E: uses-native-library") == 2


def test_the_bridge_has_every_native_method(files):
    source = Path(__file__).parents[1] / "chat/src/main/kotlin/edgelm/chat/Bridge.kt"
    symbols = run("readelf", "--wide", "--dyn-syms", files / "lib/arm64-v8a/libedgelm_bridge.so")
    declared = re.findall(r"external fun (\w+)", source.read_text())
    assert sorted(re.findall(r"Java_edgelm_chat_Bridge_(\w+)", symbols)) == sorted(declared) != []


@pytest.mark.parametrize("name", ["libedgelm_bridge.so", "liblitert-lm.so"])
def test_a_library_suits_a_phone(files, name):
    """Newer phones have pages of 16 KiB."""
    elf = run("readelf", "--wide", "--file-header", "--segments", "--dynamic", files / "lib/arm64-v8a" / name)
    assert "AArch64" in elf
    assert set(re.findall(r"LOAD .* (0x\w+)\n", elf)) == {"0x4000"}
    assert set() < set(re.findall(r"Shared library: \[(.+)\.so\]", elf)) <= {*PLATFORM, "liblitert-lm"}
