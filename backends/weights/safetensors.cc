#include "backends/weights/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "ATen/ops/empty.h"
#include "absl/strings/str_join.h"
#include "common/json_file.h"
#include "common/printable.h"
#include "common/status_macros.h"

namespace loraplex {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;

constexpr std::pair<std::string_view, at::ScalarType> kTypes[] = {
    {"F32", at::kFloat},
    {"BF16", at::kBFloat16},
    {"F16", at::kHalf},
    {"F64", at::kDouble},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
};

// Reads entry[key] as a list of sizes. False if it is anything else.
bool ReadSizes(const json& entry, const char* key, std::vector<int64_t>& sizes) {
  if (!entry.contains(key) || !entry[key].is_array()) return false;
  for (const json& size : entry[key]) {
    if (!size.is_number_unsigned() || size.get<uint64_t>() > INT64_MAX) return false;
    sizes.push_back(size.get<int64_t>());
  }
  return true;
}

// Fills in the tensor's dtype and shape, and returns its bytes' place after the header.
absl::StatusOr<Range> ParseEntry(const json& entry, StoredTensor& tensor) {
  constexpr size_t kMaxDimensions = 8;
  std::vector<int64_t> offsets;
  if (!entry.contains("dtype") || !entry["dtype"].is_string() ||
      !ReadSizes(entry, "shape", tensor.shape) || tensor.shape.size() > kMaxDimensions ||
      !ReadSizes(entry, "data_offsets", offsets) || offsets.size() != 2) {
    return tensor.Error("its header entry lacks a valid dtype, shape or data_offsets");
  }
  const auto* type = std::ranges::find(kTypes, entry["dtype"].get_ref<const std::string&>(),
                                       [](const auto& known) { return known.first; });
  if (type == std::end(kTypes)) {
    return tensor.Error(absl::StrCat("dtype ", Excerpt(entry["dtype"]), " is not supported"));
  }
  tensor.dtype = type->second;

  const Range bytes{offsets[0], offsets[1]};
  auto needed = static_cast<int64_t>(at::elementSize(tensor.dtype));
  bool overflow = false;
  // An empty tensor has strides too, and they must not overflow.
  for (const int64_t size : tensor.shape) {
    overflow |= __builtin_mul_overflow(needed, std::max<int64_t>(size, 1), &needed);
  }
  if (std::ranges::count(tensor.shape, 0) > 0) needed = 0;
  if (overflow || needed != bytes.size()) {
    return tensor.Error(absl::StrCat("shape ", ShapeText(tensor.shape), " does not fit the ",
                                     bytes.size(), " bytes that the header's data_offsets give"));
  }
  return bytes;
}

absl::StatusOr<std::string> ReadHeader(const ReadOnlyFile& file) {
  uint64_t length = 0;
  RETURN_IF_ERROR(file.Read(0, sizeof(length), &length));
  if (length > kMaxHeaderBytes || length > file.size() - sizeof(length)) {
    return Invalid(file.name(), ": truncated or not safetensors: its header claims ", length,
                   " bytes, the file has ", file.size(), ", and the limit is ", kMaxHeaderBytes);
  }
  std::string header(length, '\0');
  RETURN_IF_ERROR(file.Read(sizeof(length), std::ssize(header), header.data()));
  return header;
}

}  // namespace

absl::StatusOr<at::Tensor> StoredTensor::Read() const {
  at::Tensor values = at::empty(shape, dtype);
  RETURN_IF_ERROR(file->Read(offset, values.nbytes(), values.data_ptr()));
  return values;
}

absl::StatusOr<at::Tensor> StoredTensor::Read(Range rows, Range columns) const {
  at::Tensor values = at::empty({rows.size(), columns.size()}, dtype);
  const int64_t element = values.element_size();
  const int64_t rows_at_once = columns.size() == shape[1] ? rows.size() : 1;
  const int64_t bytes = rows_at_once * columns.size() * element;
  auto* to = static_cast<std::byte*>(values.data_ptr());
  for (int64_t row = rows.begin; row < rows.end; row += rows_at_once, to += bytes) {
    RETURN_IF_ERROR(file->Read(offset + (row * shape[1] + columns.begin) * element, bytes, to));
  }
  return values;
}

absl::Status StoredTensor::Error(std::string_view problem) const {
  return Invalid(file->name(), ": tensor ", Printable(name), ": ", problem);
}

absl::Status StoredTensor::ExpectShape(at::IntArrayRef expected) const {
  if (expected.equals(shape)) return absl::OkStatus();
  return Error(absl::StrCat("has shape ", ShapeText(shape), ", but this base model needs ",
                            ShapeText(expected)));
}

absl::Status StoredTensor::ExpectType(at::ScalarType expected) const {
  if (dtype == expected) return absl::OkStatus();
  return Error(absl::StrCat("has dtype ", at::toString(dtype), ", but its format needs ",
                            at::toString(expected)));
}

absl::StatusOr<at::Tensor> StoredTensor::ToFinite(const at::Tensor& values,
                                                  at::ScalarType to) const {
  if (!at::isFloatingType(dtype) || at::isFloat8Type(dtype)) {
    return Error(absl::StrCat("has dtype ", at::toString(dtype), "; F32, F16 or BF16 is needed"));
  }
  const auto is_finite = [](const at::Tensor& tensor) {
    if (tensor.numel() == 0) return true;
    // One pass, and NaN wins in both.
    const auto [least, most] = tensor.aminmax();
    return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
  };
  at::Tensor converted = values.to(to);
  if (is_finite(converted)) return converted;
  return Error(is_finite(values) ? absl::StrCat("holds values too large for the server's dtype, ",
                                                at::toString(to))
                                 : "holds NaN or infinite values");
}

absl::StatusOr<StoredTensors> OpenSafetensors(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(ReadOnlyFile opened, ReadOnlyFile::Open(path));
  const auto file = std::make_shared<const ReadOnlyFile>(std::move(opened));
  ASSIGN_OR_RETURN(const std::string text, ReadHeader(*file));
  const absl::StatusOr<json> header = ParseJsonObject(text);
  RETURN_IF_ERROR(WithContext(header.status(), file->name() + ": header"));
  const int64_t data_start = 8 + std::ssize(text);
  const int64_t data_bytes = file->size() - data_start;

  StoredTensors tensors;
  std::vector<std::pair<int64_t, int64_t>> places;
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__") continue;
    StoredTensor& tensor = tensors[name] = {.file = file, .name = name};
    ASSIGN_OR_RETURN(const Range bytes, ParseEntry(entry, tensor));
    if (bytes.end > data_bytes) {
      return tensor.Error(absl::StrCat("the header's data_offsets end at ", bytes.end,
                                       ", but the file is truncated to ", data_bytes));
    }
    tensor.offset = data_start + bytes.begin;
    places.emplace_back(bytes.begin, bytes.end);
  }
  places.emplace_back(data_bytes, data_bytes);
  std::ranges::sort(places);
  int64_t covered = 0;
  for (const auto& [begin, end] : places) {
    if (begin != covered) {
      return Invalid(file->name(), ": the header's data_offsets ",
                     begin < covered ? "overlap" : "leave a gap", " at ", std::min(begin, covered));
    }
    covered = end;
  }
  return tensors;
}

std::string ShapeText(at::IntArrayRef shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

}  // namespace loraplex
