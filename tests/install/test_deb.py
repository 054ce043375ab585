"""The Debian package that `cpack` makes."""

import subprocess


def output(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def test_it_has_the_files_and_names_the_libraries_that_they_need(build, tmp_path):
    output("cpack", "--config", build / "CPackConfig.cmake", "-B", tmp_path)
    (package,) = tmp_path.glob("qparity_*.deb")
    names = {line.split()[5] for line in output("dpkg-deb", "--contents", package).splitlines()}
    assert names >= {
        "./usr/bin/qparity",
        "./usr/include/qparity/gtest.h",
        "./usr/share/qparity/fixtures/scenarios/lenet.toml",
        "./usr/share/doc/qparity/copyright",
    }
    assert not [name for name in names if "_native" in name]
    depends = output("dpkg-deb", "--field", package, "Depends")
    for library in ("libabsl-dev", "libdnnl", "libedit", "libhdf5", "libhwy", "libonnx"):
        assert library in depends
