// Works something out once for each key, and keeps it for as long as the process lives.
#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

namespace tilegemm::detail {

// Each place that calls this has its own map.
template <class Map, class Make>
const auto& remembered(const typename Map::key_type& key, Make make) {
  static Map& answers = *new Map;
  static std::mutex mutex;

  std::unique_lock lock(mutex);
  if (const auto found = answers.find(key); found != answers.end()) return found->second;
  lock.unlock();  // Python's lock may be next.
  auto answer = make();
  lock.lock();
  return answers.try_emplace(key, std::move(answer)).first->second;
}

}  // namespace tilegemm::detail
