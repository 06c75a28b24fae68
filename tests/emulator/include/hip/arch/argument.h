#pragma once

namespace tilegemm::arch {

template <class Argument>
const Argument& reread(const Argument& argument) {
  return argument;
}

}  // namespace tilegemm::arch
