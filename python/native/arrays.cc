#include "python/native/arrays.h"

#include "qparity/core.h"

namespace qparity::python {
namespace {

std::string NumpyName(nanobind::dlpack::dtype type) {
  using Code = nanobind::dlpack::dtype_code;
  const int bits = type.bits;
  switch (static_cast<Code>(type.code)) {
    case Code::Float:
      return absl::StrCat("float", bits);
    case Code::Int:
      return absl::StrCat("int", bits);
    case Code::UInt:
      return absl::StrCat("uint", bits);
    case Code::Complex:
      return absl::StrCat("complex", bits);
    case Code::Bool:
      return "bool";
    default:
      return "unknown";
  }
}

}  // namespace

absl::StatusOr<TypedView> TypedViewOf(const AnyArray& array) {
  QP_ASSIGN_OR_RETURN(const DType type, ParseDType(NumpyName(array.dtype())));
  return TypedView(type, array.data(), Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()));
}

absl::StatusOr<TypedView> ViewAs(const AnyArray& array, const std::string& type_name,
                                 std::vector<uint16_t>& narrowed) {
  QP_ASSIGN_OR_RETURN(const DType type, ParseDType(type_name));
  QP_ASSIGN_OR_RETURN(const TypedView given, TypedViewOf(array));
  if (type == DType::kBfloat16 && given.type == DType::kInt16) {
    return TypedView(type, given.data, given.shape);
  }
  const DType needed = CarrierOf(type) == DType::kBfloat16 ? DType::kFloat32 : type;
  if (given.type != needed) {
    return BadInput("a tensor of ", type_name, " needs an array of ", DTypeName(needed),
                    ", and this one is ", DTypeName(given.type));
  }
  if (type == needed) return given;
  QP_ASSIGN_OR_RETURN(narrowed,
                      Bfloat16Bits({static_cast<const float*>(given.data), array.size()}, type));
  return TypedView(type, narrowed.data(), given.shape);
}

}  // namespace qparity::python
