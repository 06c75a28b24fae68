#include "plan/feeder.h"

#include <utility>

namespace tilegemm::detail {

Term Feeder::feed_first(const Launch& launch, const Corner& at, int product) {
  const Scratch& buffers = plan_.scratch;
  return feed(problem_, plan_.tail.empty() ? launch.k : problem_.k,
              {plan_.key.a, plan_.a, buffers.a, buffers.a_scales, buffers.a_flags},
              {plan_.key.b, plan_.b, buffers.b, buffers.b_scales, buffers.b_flags}, held_, launch,
              at, product);
}

Term Feeder::feed_tail(size_t index, const Launch& launch, const Corner& at, int product) {
  const TermKey& key = plan_.key.tail[index];
  const TermPlan& plan = plan_.tail[index];
  const auto& [a_buffer, b_buffer] = plan_.scratch.tail[index];
  Contents held[1 + kMostProducts];
  Term term = feed(problem_.tail[index], key.k, {key.a, plan.a, a_buffer},
                   {key.b, plan.b, b_buffer}, held, launch, at, product);
  term.k_begin = plan.k_begin;
  return term;
}

Term Feeder::feed(const Term& term, int64_t k, const Route& a, const Route& b, Contents* held,
                  const Launch& launch, const Corner& at, int product) {
  Term fed{.k = k, .a = feed(slice_of_a(term.a, at), true, k, a, held, launch)};
  for (int i = 0; i < plan_.products(); ++i) {
    Route own = b;
    own.buffer.offset += i * own.buffer.plane_stride * size_of(b.feed.type);
    own.scale_buffer.offset += i * own.scale_buffer.plane_stride * sizeof(float);
    fed.b[i] = feed(slice_of_b(term.b[product + i], at), false, k, own, held + 1 + i, launch);
  }
  launch_packs({packs_, std::exchange(pack_count_, 0)}, stream_);
  return fed;
}

Operand Feeder::feed(const Operand& operand, bool is_a, int64_t k, const Route& route,
                     Contents* held, const Launch& launch) {
  const Feed& feed = route.feed;
  if (feed.encoded) return operand;
  const bool k_major = feed.major == Major::kK;
  const auto as_lines = [&](const Matrix& it) { return k_major == is_a ? it : transposed(it); };
  // Scales have a row for each row of a, or column of b.
  const auto turned = [&](const Matrix& it) { return k_major ? it : transposed(it); };
  const int64_t extent = is_a ? launch.m : launch.n;
  const int64_t lines = k_major ? extent : k, length = k_major ? k : extent;
  const bool keeps_scales = feed.scaling != Scaling::kNone;
  Operand fed{.scales = keeps_scales ? operand.scales : BlockScales{}};
  if (!feed.packed) {
    Matrix direct = as_lines(plan_.parts > 1 ? side_by_side(operand.matrix) : operand.matrix);
    direct.type = feed.type;  // They differ only if K is 0.
    if (length == 1) direct.column_stride = 1;
    if (lines == 1) direct.row_stride = 0;
    fed.matrix = as_lines(direct);
    return fed;
  }

  const Matrix steps{.outer_stride = route.key.varies_outer,
                     .inner_stride = route.key.varies_inner};
  const int64_t inner = plan_.key.grouped() ? launch.groups.count : launch.batch.inner;
  const Batch batch{steps.outer_stride ? launch.batch.outer : 1, steps.inner_stride ? inner : 1};
  const Matrix target = view(scratch_, route.buffer, feed.type, steps);
  const bool quantizes = plan_.quantizes() && keeps_scales;
  fed.matrix = as_lines(target);
  if (quantizes) {
    fed.scales = {transposed(view(scratch_, route.scale_buffer, DType::kFloat32, steps)),
                  feed.scaling == Scaling::kByBlock ? kScaleBlockBits : 0};
  }

  const Encoded& encoded = operand.encoded;
  const Matrix factors = keeps_scales ? Matrix{} : operand.scales.matrix;
  const Contents contents(operand.matrix.data, encoded ? encoded.scales.matrix.data : factors.data,
                          lines, length, batch.count());
  // The products of a pair may share their codes and scales, and differ in the table.
  if (std::exchange(*held, contents) == contents && !(encoded && problem_.is_pair())) return fed;

  if (quantizes) {
    launch_quantize({as_lines(operand.matrix), lines, length, batch, {target, fed.scales}},
                    stream_);
  } else if (encoded) {
    const bool along_k = encoded.major == Major::kK;
    const auto as_weight = [&](const Matrix& it) { return along_k ? transposed(it) : it; };
    launch_decode({as_weight(operand.matrix), encoded.scales, *encoded.encoding,
                   as_weight(fed.matrix), along_k ? extent : k, along_k ? k : extent, batch},
                  stream_);
  } else {
    PackJob& pack = packs_[pack_count_++] = {
        .source = as_lines(operand.matrix),
        .target = target,
        .rows = lines,
        .columns = length,
        .batch = batch,
        .scales = turned(factors),
        .scale_row_bits = k_major ? operand.scales.line_bits : kScaleBlockBits,
        .scale_column_bits = k_major ? kScaleBlockBits : operand.scales.line_bits,
        .plane_stride = feed.planes > 1 ? route.buffer.plane_stride : 0,
        .flags = {reinterpret_cast<int8_t*>(scratch_ + route.flag_buffer.offset),
                  uint32_t(route.flag_buffer.line_stride), launch.split_flags.limit},
    };
    if (plan_.parts > 1) {
      pack.parts = is_a ? Parts::kSideBySide : Parts::kBlocks;
      pack.source.conjugated ^= !is_a && k_major;
    }
  }
  return fed;
}

}  // namespace tilegemm::detail
