# What qparity needs to build and to run its tests, from conda-forge. See docs/engines.md.
name: qparity
channels:
  - conda-forge
  - nodefaults
dependencies:
  - binutils
  - c-compiler
  - cxx-compiler
  - ccache
  - cmake >=3.22
  - make
  - pkg-config
  - cli11
  - hdf5 >=1.10 nompi*
  - libabseil
  - libedit
  - libhwy
  - libonnx
  - libprotobuf
  - libutf8proc
  - libzip
  - nlohmann_json
  - onednn * omp*
  - pugixml
  - tomlplusplus
  - xxhash
  - zlib
  # For the tests.
  - gmock
  - gtest
  - rapidcheck
  - python >=3.10
  - h5py
  - numpy
  - pytest
