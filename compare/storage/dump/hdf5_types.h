#pragma once

#include "compare/storage/dump/dtype.h"
#include "compare/storage/dump/h5.h"

namespace qparity::dump {

// The carrier of `type` as HDF5 describes it, and as h5py would where it has that type.
h5::Handle Hdf5TypeOf(DType type);

}  // namespace qparity::dump
