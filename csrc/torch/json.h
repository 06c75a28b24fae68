// Private ops hand lists of records to Python as JSON.
#pragma once

#include <iomanip>
#include <sstream>
#include <string>

namespace tilegemm::detail {

// Calls write(stream, item) for each item.
template <class Items, class Write>
std::string json_list(const Items& items, Write write) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << std::boolalpha << '[';
  const char* separator = "";
  for (const auto& item : items) {
    out << separator;
    write(out, item);
    separator = ",";
  }
  out << ']';
  return out.str();
}

}  // namespace tilegemm::detail
