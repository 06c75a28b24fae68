// Private ops hand their findings to Python as lists of dicts.
#pragma once

#include <ATen/core/ivalue.h>

#include <initializer_list>

#include "plan/backend.h"

namespace tilegemm::detail {

// In a schema, "Any[]". An op that returns one is boxed, as unboxed ones can't return Any.
class Records {
 public:
  void add(std::initializer_list<std::pair<const char*, c10::IValue>> fields) {
    c10::impl::GenericDict record(c10::StringType::get(), c10::AnyType::get());
    for (const auto& [name, value] : fields) record.insert(name, value);
    list_.push_back(std::move(record));
  }

  void extend_last(const char* name, const c10::IValue& value) {
    list_.get(list_.size() - 1).toGenericDict().insert(name, value);
  }

  c10::IValue boxed() const { return list_; }

 private:
  c10::impl::GenericList list_{c10::AnyType::get()};
};

// Each has the fields of Python's `Plan`.
Records records_of(const std::vector<Explanation>& plans);

}  // namespace tilegemm::detail
