// Three facts about a tensor that Python gives too slowly: asking for them costs more than all the
// rest of an update's host time. So they are read from torch's own objects.
//
// No layout is assumed. Each field is searched for in one tensor whose values are known, and
// confirmed in another. On a torch where that fails, the reader asks Python.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>

namespace fusedopt {

class TensorFields {
 public:
  static std::optional<TensorFields> find(pybind11::handle torch, pybind11::handle get_storage) {
    try {
      const TensorFields fields = search(torch, get_storage, 1009, 3001);
      if (fields.places_ == search(torch, get_storage, 2003, 4001).places_) return fields;
    } catch (const std::exception&) {
      // This torch lacks a field, or a function that the search calls.
    }
    return std::nullopt;
  }

  // Tensors with the same dispatch keys have the same layout, kind of device and lazy bits.
  uintptr_t dispatch_keys(PyObject* tensor) const { return word(impl_of(tensor), places_[kKeys]); }

  int64_t storage_offset(PyObject* tensor) const { return word(impl_of(tensor), places_[kOffset]); }

  int64_t storage_bytes(PyObject* tensor) const {
    const uintptr_t storage = word(impl_of(tensor), places_[kStorage]);
    return storage ? word(storage, places_[kBytes]) : 0;
  }

 private:
  enum Field { kImpl, kStorage, kOffset, kKeys, kBytes, kFields };

  static uintptr_t word(uintptr_t object, int place) {
    uintptr_t value;
    std::memcpy(&value, reinterpret_cast<const uintptr_t*>(object) + place, sizeof value);
    return value;
  }

  // Stops at the field, and so stays inside any object that has it.
  template <class Test>
  static int first_place(Test is_the_field) {
    constexpr int kMostWords = 32;
    for (int place = 0; place < kMostWords; ++place) {
      if (is_the_field(place)) return place;
    }
    throw std::out_of_range("no such field");
  }

  static int place_of(uintptr_t value, uintptr_t object) {
    return first_place([&](int place) { return word(object, place) == value; });
  }

  static TensorFields search(pybind11::handle torch, pybind11::handle get_storage, int offset,
                             int count) {
    using namespace pybind11::literals;
    const pybind11::object tensor =
        torch.attr("empty")(count, "dtype"_a = torch.attr("complex64"), "device"_a = "cpu")
            .attr("narrow")(0, offset, 1);
    const auto impl = tensor.attr("_cdata").cast<uintptr_t>();
    const auto storage = get_storage(tensor).attr("_cdata").cast<uintptr_t>();
    const auto follows = [&](const char* setter, int place) {
      const pybind11::object set_bit = torch.attr("_C").attr(setter);
      set_bit(tensor, true);
      const uintptr_t with_bit = word(impl, place);
      set_bit(tensor, false);
      return word(impl, place) != with_bit;
    };
    TensorFields fields;
    fields.places_[kImpl] = place_of(impl, reinterpret_cast<uintptr_t>(tensor.ptr()));
    fields.places_[kStorage] = place_of(storage, impl);
    fields.places_[kOffset] = place_of(offset, impl);
    fields.places_[kBytes] = place_of(count * 2 * sizeof(float), storage);
    fields.places_[kKeys] = first_place(
        [&](int place) { return follows("_set_neg", place) && follows("_set_conj", place); });
    return fields;
  }

  uintptr_t impl_of(PyObject* tensor) const {
    return word(reinterpret_cast<uintptr_t>(tensor), places_[kImpl]);
  }

  std::array<int, kFields> places_;
};

}  // namespace fusedopt
