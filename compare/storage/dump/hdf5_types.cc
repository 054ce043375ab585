#include "compare/storage/dump/hdf5_types.h"

namespace qparity::dump {
namespace {

h5::Handle HalfType(size_t exponent_bits) {
  const size_t mantissa_bits = 15 - exponent_bits;
  h5::Handle type(H5Tcopy(H5T_IEEE_F32LE));
  H5Tset_fields(type, 15, mantissa_bits, exponent_bits, 0, mantissa_bits);
  H5Tset_size(type, 2);
  H5Tset_ebias(type, (size_t{1} << (exponent_bits - 1)) - 1);
  return type;
}

h5::Handle FlagType() {
  constexpr int8_t kFalse = 0;
  constexpr int8_t kTrue = 1;
  h5::Handle type(H5Tenum_create(H5T_STD_I8LE));
  H5Tenum_insert(type, "FALSE", &kFalse);
  H5Tenum_insert(type, "TRUE", &kTrue);
  return type;
}

}  // namespace

h5::Handle Hdf5TypeOf(DType type) {
  const h5::Lock lock;
  const auto copy = [](hid_t standard) { return h5::Handle(H5Tcopy(standard)); };
  switch (type) {
    case DType::kFloat32:
      return copy(H5T_IEEE_F32LE);
    case DType::kFloat64:
      return copy(H5T_IEEE_F64LE);
    case DType::kFloat16:
      return HalfType(5);
    case DType::kInt8:
      return copy(H5T_STD_I8LE);
    case DType::kInt16:
      return copy(H5T_STD_I16LE);
    case DType::kInt32:
      return copy(H5T_STD_I32LE);
    case DType::kInt64:
      return copy(H5T_STD_I64LE);
    case DType::kUint8:
      return copy(H5T_STD_U8LE);
    case DType::kUint16:
      return copy(H5T_STD_U16LE);
    case DType::kUint32:
      return copy(H5T_STD_U32LE);
    case DType::kUint64:
      return copy(H5T_STD_U64LE);
    case DType::kBool:
      return FlagType();
    case DType::kBfloat16:
    case DType::kFloat8E4m3fn:
    case DType::kFloat8E4m3fnuz:
    case DType::kFloat8E5m2:
    case DType::kFloat8E5m2fnuz:
    case DType::kFloat8E8m0fnu:
      return HalfType(8);
  }
  return {};
}

}  // namespace qparity::dump
