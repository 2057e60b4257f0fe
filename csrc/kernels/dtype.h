// The element types that kernels compute with, and the step from a run-time type to a template.
#pragma once

#include <stdexcept>

#include "simd/convert.h"

namespace tlo {

enum class FloatType { kFloat32, kFloat64, kHalf, kBFloat16 };
enum class IndexType { kInt8, kInt16, kInt32, kInt64, kUInt8, kUInt16, kUInt32, kUInt64 };

// Calls body<T>() for the C++ type that `type` names.
template <class Body>
decltype(auto) dispatch(FloatType type, Body&& body) {
  switch (type) {
    case FloatType::kFloat32:
      return body.template operator()<float>();
    case FloatType::kFloat64:
      return body.template operator()<double>();
    case FloatType::kHalf:
      return body.template operator()<Half>();
    default:
      return body.template operator()<BFloat16>();
  }
}

template <class Body>
decltype(auto) dispatch(IndexType type, Body&& body) {
  switch (type) {
    case IndexType::kInt8:
      return body.template operator()<int8_t>();
    case IndexType::kInt16:
      return body.template operator()<int16_t>();
    case IndexType::kInt32:
      return body.template operator()<int32_t>();
    case IndexType::kInt64:
      return body.template operator()<int64_t>();
    case IndexType::kUInt8:
      return body.template operator()<uint8_t>();
    case IndexType::kUInt16:
      return body.template operator()<uint16_t>();
    case IndexType::kUInt32:
      return body.template operator()<uint32_t>();
    default:
      return body.template operator()<uint64_t>();
  }
}

inline int64_t size_of(FloatType type) {
  return dispatch(type, []<class T> { return sizeof(T); });
}

inline FloatType accumulator_of(FloatType type) {
  return type == FloatType::kFloat64 ? type : FloatType::kFloat32;
}

}  // namespace tlo
