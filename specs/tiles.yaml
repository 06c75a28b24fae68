# Every kernel that torch_tilegemm builds. docs/specs.md explains each key, and
# `python -m torch_tilegemm spec` checks this file and lists its tiles.
version: 1

architectures:
  sm_80: {shared_bytes: 166912, wave_size: 32, instructions: [mma]}
  sm_86: {shared_bytes: 101376, wave_size: 32, instructions: [mma]}
  sm_87: {shared_bytes: 166912, wave_size: 32, instructions: [mma]}
  sm_89: {shared_bytes: 101376, wave_size: 32, instructions: [mma]}
  sm_90: {shared_bytes: 232448, wave_size: 32, instructions: [mma, mma_sm90, wgmma], target: 90a}
  sm_100: {shared_bytes: 232448, wave_size: 32, instructions: [mma, mma_sm90]}
  sm_103: {shared_bytes: 232448, wave_size: 32, instructions: [mma, mma_sm90]}
  sm_110: {shared_bytes: 232448, wave_size: 32, instructions: [mma, mma_sm90]}
  sm_120: {shared_bytes: 101376, wave_size: 32, instructions: [mma, mma_sm90]}
  sm_121: {shared_bytes: 101376, wave_size: 32, instructions: [mma, mma_sm90]}
  gfx90a: {shared_bytes: 65536, wave_size: 64, instructions: [mfma, mfma_gfx90a],
           flushes_subnormals: true}
  gfx942: {shared_bytes: 65536, wave_size: 64, instructions: [mfma, mfma_gfx942]}
  gfx950: {shared_bytes: 163840, wave_size: 64, instructions: [mfma, mfma_gfx950], banks: 64}
  gfx1100: {shared_bytes: 65536, wave_size: 32, instructions: [wmma_gfx11]}
  gfx1201: {shared_bytes: 65536, wave_size: 32, instructions: [wmma_gfx12]}

# Each axis is a list of factors, outermost first. Extents that are left out are fitted to the tile.
distributions:
  # Copies. Neighbouring threads lie side by side in a row; the block, a wave or a thread then has
  # consecutive rows.
  block_raked: {rows: [register, thread], columns: [register, thread, vector]}
  warp_raked: {rows: [wave, register, lane], columns: [register, lane, vector]}
  thread_raked: {rows: [thread, register], columns: [register, thread, vector]}

  # Reads of an AMD atom's operands, as M or N by one step of K. A lane's rows are 16 apart, or are
  # neighbours, which lets one read fetch several where M or N is the contiguous axis.
  spread_rows: {rows: [wave, register, {lane: 16, stride: 1}], columns: [lane, vector]}
  adjacent_rows: {rows: [wave, {lane: 16, stride: 1}, register], columns: [lane, vector]}

tiles:
  # Plain FMA: every type, any strides, both vendors.
  - name: fma_f32_64x128
    family: fma
    architectures: [sm_*, gfx*]
    types: [float32, float16, bfloat16, float8_e4m3fn, float8_e5m2]
    block: [64, 128, 32]
    threads: [16, 32]
    stages: 2
    copy: block_raked

  - name: fma_f32_128x64
    family: fma
    architectures: [sm_*, gfx*]
    types: [float32]
    block: [128, 64, 16]
    threads: [16, 8]
    stages: 3
    copy: block_raked
    shared_a: m
    blocks_per_sm: 3

  - name: fma_f32_128x128
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [128, 128, 8]
    threads: [16, 8]
    stages: 4
    copy: block_raked
    shared_a: m
    blocks_per_sm: 2

  - name: fma_f32_64x64
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [64, 64, 16]
    threads: [16, 8]
    stages: 4
    copy: block_raked
    shared_a: m
    blocks_per_sm: 4

  - name: fma_f32_32x64
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [32, 64, 16]
    threads: [8, 16]
    stages: 4
    copy: block_raked
    shared_a: m
    blocks_per_sm: 4

  - name: fma_f32_32x64_k8
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [32, 64, 8]
    threads: [8, 8]
    stages: 5
    copy: block_raked
    shared_a: m
    blocks_per_sm: 8

  - name: fma_f32_32x32
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [32, 32, 32]
    threads: [16, 8]
    stages: 4
    copy: block_raked
    shared_a: m
    blocks_per_sm: 4

  - name: fma_f32_32x32_k16
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [32, 32, 16]
    threads: [8, 8]
    stages: 3
    copy: block_raked
    shared_a: m
    blocks_per_sm: 8

  - name: fma_f32_16x32
    family: fma
    architectures: [sm_*]
    types: [float32]
    block: [16, 32, 64]
    threads: [8, 16]
    stages: 4
    copy: block_raked
    shared_a: m
    blocks_per_sm: 4

  - name: fma_f64_64x64
    family: fma
    architectures: [sm_*, gfx9*]
    types: [float64]
    block: [64, 64, 16]
    threads: [16, 16]
    stages: 2
    copy: block_raked

  # The deeper one would spill on Radeon.
  - name: fma_f64_64x64_k8
    family: fma
    architectures: [gfx1*]
    types: [float64]
    block: [64, 64, 8]
    threads: [16, 16]
    stages: 2
    copy: block_raked

  - name: fma_c64_64x64
    family: fma
    architectures: [sm_*, gfx*]
    types: [complex64]
    block: [64, 64, 16]
    threads: [16, 16]
    stages: 2
    copy: block_raked

  - name: fma_c128_64x32
    family: fma
    architectures: [sm_*, gfx*]
    types: [complex128]
    block: [64, 32, 8]
    threads: [16, 16]
    stages: 2
    copy: block_raked

  - name: fma_i8_64x64
    family: fma
    architectures: [sm_*, gfx*]
    types: [int8]
    block: [64, 64, 32]
    threads: [16, 16]
    stages: 2
    copy: block_raked

  # Huge batches of small matrices. The block is one thread's or one wave's.
  - name: small_1x1
    family: small
    architectures: [sm_*, gfx*]
    types: [float32, float16, bfloat16]
    per: thread
    block: [1, 1, 1]
    threads: 128
    matrices: 4
    blocks_per_sm: 12

  - name: small_4x8
    family: small
    architectures: [sm_*, gfx*]
    types: [float32, float16, bfloat16]
    per: thread
    block: [4, 8, 1]
    threads: 128
    blocks_per_sm: 6

  - name: small_f64_1x1
    family: small
    architectures: [sm_*, gfx*]
    types: [float64]
    per: thread
    block: [1, 1, 1]
    threads: 256
    matrices: 2

  - name: small_c64_1x1
    family: small
    architectures: [sm_*, gfx*]
    types: [complex64]
    per: thread
    block: [1, 1, 1]
    threads: 256
    matrices: 2

  - name: small_16x16
    family: small
    architectures: [sm_*]
    types: [float16, bfloat16]
    per: wave
    block: [16, 16, 16]
    threads: 128
    atom: matrix
    blocks_per_sm: 8

  - name: small_32x32
    family: small
    architectures: [sm_*]
    types: [float16, bfloat16]
    per: wave
    block: [32, 32, 32]
    threads: 128
    atom: matrix
    blocks_per_sm: 4

  - name: small_64x64
    family: small
    architectures: [sm_*]
    types: [float16, bfloat16]
    per: wave
    block: [64, 64, 64]
    threads: 64
    atom: matrix

  - name: small_f32_16x16
    family: small
    architectures: [sm_*]
    types: [float32]
    per: wave
    block: [16, 16, 16]
    threads: 128
    blocks_per_sm: 5

  - name: small_f32_32x32
    family: small
    architectures: [sm_*]
    types: [float32]
    per: wave
    block: [32, 32, 16]
    threads: 128
    blocks_per_sm: 4

  # mma.sync: sm_80 and later.
  - name: mma_64x64
    family: mma
    architectures: [sm_*]
    types: [float16, bfloat16]
    block: [64, 64, 64]
    wave: [32, 32]
    atom: m16n8k16
    stages: 3
    copy: block_raked
    swizzle: xor
    blocks_per_sm: 2

  - name: mma_128x128
    family: mma
    architectures: [sm_*]
    types: [float16, bfloat16]
    block: [128, 128, 32]
    wave: [64, 64]
    atom: m16n8k16
    stages: 4
    copy: block_raked
    swizzle: lane_groups
    blocks_per_sm: 2

  - name: mma_128x256
    family: mma
    architectures: [sm_80, sm_87, sm_90, sm_100, sm_103, sm_110]
    types: [float16, bfloat16]
    block: [128, 256, 64]
    wave: [64, 64]
    atom: m16n8k16
    stages: 3
    copy: block_raked
    swizzle: lane_groups

  - name: mma_16x64
    family: mma
    architectures: [sm_*]
    types: [float16, bfloat16]
    block: [16, 64, 128]
    wave: [16, 16]
    atom: m16n8k16
    stages: 4
    copy: block_raked
    swizzle: xor
    blocks_per_sm: 2

  - name: mma_i8_128x128
    family: mma
    architectures: [sm_*]
    types: [int8]
    block: [128, 128, 64]
    wave: [64, 64]
    atom: m16n8k32
    stages: 4
    copy: block_raked
    swizzle: xor
    blocks_per_sm: 2

  - name: mma_tf32_128x128
    family: mma
    architectures: [sm_*]
    types: [float32]
    block: [128, 128, 16]
    wave: [64, 64]
    atom: m16n8k8
    stages: 4
    copy: block_raked
    swizzle: xor
    math: tf32
    blocks_per_sm: 2

  - name: mma_split_128x64
    family: mma
    architectures: [sm_*]
    types: [float32]
    block: [128, 64, 32]
    wave: [32, 32]
    atom: m16n8k16
    stages: 2
    copy: block_raked
    swizzle: xor
    math: split

  - name: mma_f64_64x64
    family: mma
    architectures: [sm_*]
    types: [float64]
    block: [64, 64, 16]
    wave: [32, 32]
    atom: m8n8k4
    stages: 4
    copy: block_raked
    swizzle: padded
    blocks_per_sm: 2

  - name: mma_f64_32x32
    family: mma
    architectures: [sm_90, sm_100, sm_103, sm_110, sm_120, sm_121]
    types: [float64]
    block: [32, 32, 16]
    wave: [16, 16]
    atom: m16n8k4
    stages: 4
    copy: block_raked
    swizzle: padded
    blocks_per_sm: 4

  - name: mma_f64_128x64
    family: mma
    architectures: [sm_90, sm_100, sm_103, sm_110, sm_120, sm_121]
    types: [float64]
    block: [128, 64, 16]
    wave: [32, 32]
    atom: m16n8k4
    stages: 3
    copy: block_raked
    swizzle: padded

  - name: mma_f64_128x128
    family: mma
    architectures: [sm_90, sm_100]
    types: [float64]
    block: [128, 128, 16]
    wave: [64, 32]
    atom: m16n8k4
    stages: 4
    copy: block_raked
    swizzle: padded

  # mma.sync on single elements: small products whose rows start anywhere.
  # The one that is only for sm_90 would spill registers on sm_86.
  - {name: unaligned_16x32x128, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [16, 32, 128], wave: [16, 8], blocks_per_sm: 4}
  - {name: unaligned_16x64x32, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [16, 64, 32], wave: [16, 16], blocks_per_sm: 6}
  - {name: unaligned_32x32x32, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [32, 32, 32], wave: [16, 16], blocks_per_sm: 8}
  - {name: unaligned_32x32x128, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [32, 32, 128], wave: [16, 8], blocks_per_sm: 3}
  - {name: unaligned_32x128x16, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [32, 128, 16], wave: [16, 32], blocks_per_sm: 4}
  - {name: unaligned_64x32x64, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [64, 32, 64], wave: [16, 16], blocks_per_sm: 3}
  - {name: unaligned_64x64x32, family: unaligned, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 64, 32], wave: [32, 16], blocks_per_sm: 4}
  - {name: unaligned_64x128x32, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [64, 128, 32], wave: [32, 32], blocks_per_sm: 2}

  # The same on pairs of elements, where rows start on 4 bytes. These suit a long K too.
  - {name: paired_32x64x64, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [32, 64, 64], wave: [16, 16], stages: 4, blocks_per_sm: 3}
  - {name: paired_64x32x64, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [64, 32, 64], wave: [16, 16], stages: 4, blocks_per_sm: 3}
  - {name: paired_64x64x64, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [64, 64, 64], wave: [32, 16], stages: 3, blocks_per_sm: 3}
  - {name: paired_128x128x32, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [128, 128, 32], wave: [64, 32], stages: 4, blocks_per_sm: 2}
  - {name: paired_32x32x128, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [32, 32, 128], wave: [16, 8], stages: 4, blocks_per_sm: 2}
  - {name: paired_64x128x64, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [64, 128, 64], wave: [32, 32], stages: 3, blocks_per_sm: 2}
  - {name: paired_128x64x64, family: unaligned, architectures: [sm_*], types: [float16, bfloat16],
     block: [128, 64, 64], wave: [32, 32], stages: 3, blocks_per_sm: 2}

  # mma.sync on a few rows and a 4-bit weight. Two of them need an A100's shared memory.
  - {name: decoding_8x16, family: decoding, architectures: [sm_*], types: [float16, bfloat16],
     block: [8, 16, 512], wave: [8, 16, 128], stages: 5, blocks_per_sm: 2}
  - {name: decoding_8x64, family: decoding, architectures: [sm_80, sm_87, sm_90, sm_100, sm_103, sm_110],
     types: [float16, bfloat16], block: [8, 64, 256], wave: [8, 64, 64], stages: 5, blocks_per_sm: 2}
  - {name: decoding_16x32, family: decoding, architectures: [sm_80, sm_87, sm_90, sm_100, sm_103, sm_110],
     types: [float16, bfloat16], block: [16, 32, 512], wave: [16, 32, 64], stages: 4}
  - {name: decoding_16x64, family: decoding, architectures: [sm_*], types: [float16, bfloat16],
     block: [16, 64, 256], wave: [16, 64, 64], stages: 3, blocks_per_sm: 2}
  - &decoding_32x64 {name: decoding_32x64, family: decoding, architectures: [sm_8*, sm_90],
     types: [float16, bfloat16], block: [32, 64, 256], wave: [32, 64, 64], stages: 2, blocks_per_sm: 2}
  # On Blackwell, the wider wave would spill.
  - {<<: *decoding_32x64, name: decoding_32x64_narrow, architectures: [sm_1*], wave: [32, 32, 128]}

  # TMA and wgmma: Hopper.
  - {name: wgmma_128x256, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 256, 64], wave: [64, 256], stages: 4}
  - {name: wgmma_128x192, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 192, 64], wave: [64, 192], stages: 4}
  - {name: wgmma_128x160, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 160, 64], wave: [64, 160], stages: 4}
  - {name: wgmma_128x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 128, 64], wave: [64, 128], stages: 6}
  - {name: wgmma_128x112, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 112, 64], wave: [64, 112], stages: 6}
  - {name: wgmma_128x64, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 64, 64], wave: [64, 64], stages: 8}
  - {name: wgmma_192x192, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [192, 192, 64], wave: [64, 192], stages: 4}
  - {name: wgmma_256x160, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [256, 160, 64], wave: [128, 160], stages: 3}
  - {name: wgmma_64x192, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 192, 64], wave: [64, 192], stages: 6}
  - {name: wgmma_64x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 128, 64], wave: [64, 128], stages: 8}
  - {name: wgmma_128x96, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 96, 64], wave: [64, 96], stages: 6}
  - {name: wgmma_64x96, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 96, 64], wave: [64, 96], stages: 8}
  - {name: wgmma_64x64, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 64, 64], wave: [64, 64], stages: 12}
  - {name: wgmma_64x32, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 32, 64], wave: [64, 32], stages: 16}
  - {name: wgmma_64x16, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 16, 64], wave: [64, 16], stages: 20}
  - {name: wgmma_64x128_pair, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 128, 64], wave: [64, 128], stages: 3, blocks_per_sm: 2, unaligned: realign}
  - {name: wgmma_64x64_pair, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 64, 64], wave: [64, 64], stages: 5, blocks_per_sm: 2, unaligned: realign}
  - {name: wgmma_64x16_pair, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 16, 64], wave: [64, 16], stages: 8, blocks_per_sm: 2, unaligned: realign}
  - {name: wgmma_pingpong_128x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 128, 64], wave: [128, 128], stages: 6, schedule: pingpong}
  - {name: wgmma_pingpong_128x192, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 192, 64], wave: [128, 192], stages: 4, schedule: pingpong}
  - {name: wgmma_pingpong_64x256, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 256, 64], wave: [64, 256], stages: 4, schedule: pingpong}
  - {name: wgmma_pingpong_64x64, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 64, 64], wave: [64, 64], stages: 12, schedule: pingpong}
  - {name: wgmma_4bit_256x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [256, 128, 64], wave: [128, 128], stages: 4, decoders: 1}
  - {name: wgmma_4bit_128x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 128, 64], wave: [64, 128], stages: 6, decoders: 2}
  - {name: wgmma_4bit_64x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [64, 128, 64], wave: [64, 128], stages: 9, decoders: 3}
  - {name: wgmma_4bit_a_128x64, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 64, 128], wave: [64, 64], stages: 6, decodes_a: true}
  - {name: wgmma_4bit_a_128x128, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 128, 128], wave: [64, 128], stages: 4, decodes_a: true}
  - {name: wgmma_4bit_a_128x256, family: wgmma, architectures: [sm_90], types: [float16, bfloat16],
     block: [128, 256, 64], wave: [64, 256], stages: 4, decodes_a: true}
  - {name: wgmma_i8_128x192, family: wgmma, architectures: [sm_90], types: [int8],
     block: [128, 192, 128], wave: [64, 192], stages: 5}
  - {name: wgmma_i8_128x128, family: wgmma, architectures: [sm_90], types: [int8],
     block: [128, 128, 128], wave: [64, 128], stages: 6}
  - {name: wgmma_i8_64x64, family: wgmma, architectures: [sm_90], types: [int8],
     block: [64, 64, 128], wave: [64, 64], stages: 12}
  - {name: wgmma_f8_64x32, family: wgmma, architectures: [sm_90], types: [float8_e4m3fn, float8_e5m2],
     block: [64, 32, 128], wave: [64, 32], stages: 16}
  - {name: wgmma_f8_128x64, family: wgmma, architectures: [sm_90], types: [float8_e4m3fn, float8_e5m2],
     block: [128, 64, 128], wave: [64, 64], stages: 8}
  - {name: wgmma_f8_128x128, family: wgmma, architectures: [sm_90], types: [float8_e4m3fn, float8_e5m2],
     block: [128, 128, 128], wave: [64, 128], stages: 6}
  - {name: wgmma_f8_192x128, family: wgmma, architectures: [sm_90], types: [float8_e4m3fn, float8_e5m2],
     block: [192, 128, 128], wave: [64, 128], stages: 5}
  - {name: wgmma_f8_256x128, family: wgmma, architectures: [sm_90], types: [float8_e4m3fn, float8_e5m2],
     block: [256, 128, 128], wave: [128, 128], stages: 4}
  - {name: wgmma_tf32_128x256, family: wgmma, architectures: [sm_90], types: [float32],
     block: [128, 256, 32], wave: [64, 256], stages: 4, math: tf32}
  - {name: wgmma_tf32_128x128, family: wgmma, architectures: [sm_90], types: [float32],
     block: [128, 128, 32], wave: [64, 128], stages: 6, math: tf32}
  - {name: wgmma_tf32_64x64, family: wgmma, architectures: [sm_90], types: [float32],
     block: [64, 64, 32], wave: [64, 64], stages: 12, math: tf32}
  - {name: wgmma_split_128x96, family: wgmma, architectures: [sm_90], types: [float32],
     block: [128, 96, 32], wave: [64, 96], stages: 4, math: split}
  - {name: wgmma_split_128x64, family: wgmma, architectures: [sm_90], types: [float32],
     block: [128, 64, 32], wave: [64, 64], stages: 6, math: split}
  - {name: wgmma_split_128x32, family: wgmma, architectures: [sm_90], types: [float32],
     block: [128, 32, 32], wave: [64, 32], stages: 8, math: split}
  - {name: wgmma_split_128x128, family: wgmma, architectures: [sm_90], types: [float32],
     block: [128, 128, 32], wave: [64, 128], stages: 5, math: split}

  # MFMA and WMMA: AMD. Each tile leaves room for two waves or more on a SIMD.
  - &mfma
    name: mfma_128x64
    family: mfma
    architectures: [gfx90a, gfx942]
    types: [float16, bfloat16]
    block: [128, 64, 64]
    wave: [64, 32]
    atom: m16n16k16
    stages: 1
    blocks_per_sm: 2
    copy: block_raked
    k_major: {read: spread_rows, swizzle: xor}
    mn_major: {read: adjacent_rows, swizzle: lane_groups}
  - {<<: *mfma, name: mfma_256x256, block: [256, 256, 64], wave: [128, 64], schedule: pingpong,
     blocks_per_sm: 1}
  - {<<: *mfma, name: mfma_256x128, block: [256, 128, 64], wave: [64, 64], schedule: pingpong,
     blocks_per_sm: 1}
  - {<<: *mfma, name: mfma_16x128, block: [16, 128, 64], wave: [16, 32], copy: warp_raked,
     blocks_per_sm: 3}
  - &mfma_f32 {<<: *mfma, name: mfma_f32_128x64, types: [float32], block: [128, 64, 32],
     atom: m16n16k4_f32}
  - {<<: *mfma_f32, name: mfma_tf32_128x128, architectures: [gfx942], block: [128, 128, 32],
     wave: [64, 64], atom: m16n16k8_tf32}
  - &mfma_f64 {<<: *mfma, name: mfma_f64_64x64, types: [float64], block: [64, 64, 16],
     wave: [32, 32], atom: m16n16k4_f64, stages: 2}

  # gfx950 has 64 banks, so its swizzles differ, and room for two stages.
  - &mfma950
    <<: *mfma
    name: mfma950_128x128
    architectures: [gfx950]
    block: [128, 128, 64]
    wave: [64, 64]
    atom: m16n16k32
    stages: 2
    load: direct
    mn_major: {read: spread_rows, swizzle: lane_groups, transpose: true}
  - {<<: *mfma950, name: mfma950_256x256, block: [256, 256, 64], wave: [128, 64],
     schedule: pingpong, blocks_per_sm: 1}
  - {<<: *mfma950, name: mfma950_256x128, block: [256, 128, 64], schedule: pingpong,
     blocks_per_sm: 1}
  - {<<: *mfma950, name: mfma950_16x128, block: [16, 128, 128], wave: [16, 32], copy: warp_raked}
  - {<<: *mfma_f32, name: mfma950_f32_128x64, architectures: [gfx950], stages: 2, load: direct}
  - {<<: *mfma_f64, name: mfma950_f64_64x64, architectures: [gfx950], load: direct}

  - &wmma11
    <<: *mfma
    name: wmma11_64x64
    family: wmma
    architectures: [gfx1100]
    block: [64, 64, 32]
    wave: [32, 32]
    atom: m16n16k16_gfx11
    stages: 2
  - {<<: *wmma11, name: wmma11_128x128, block: [128, 128, 32], wave: [64, 32]}
  - {<<: *wmma11, name: wmma11_16x64, block: [16, 64, 64], wave: [16, 32]}
  - &wmma12 {<<: *wmma11, name: wmma12_64x64, architectures: [gfx1201], atom: m16n16k16_gfx12}
  - {<<: *wmma12, name: wmma12_128x128, block: [128, 128, 32], wave: [64, 32]}
  - {<<: *wmma12, name: wmma12_16x64, block: [16, 64, 64], wave: [16, 32]}

  # 8-bit operands have no mn_major: one whose K is not contiguous is packed. Each float8 tile
  # lists its card's own encoding, and those of 128 x 128 take block scales.
  - &mfma_i8
    name: mfma_i8_128x128
    family: mfma
    architectures: [gfx942]
    types: [int8]
    block: [128, 128, 128]
    wave: [64, 64]
    atom: m16n16k32_i8
    stages: 1
    blocks_per_sm: 2
    copy: block_raked
    k_major: {read: spread_rows, swizzle: xor}
  - {<<: *mfma_i8, name: mfma90a_i8_128x128, architectures: [gfx90a], atom: m16n16k16_i8}
  - &mfma_f8 {<<: *mfma_i8, name: mfma_f8_128x128, types: [float8_e4m3fnuz, float8_e5m2fnuz],
     atom: m16n16k32_f8}
  - {<<: *mfma_f8, name: mfma_f8_256x256, block: [256, 256, 128], wave: [128, 64],
     schedule: pingpong, blocks_per_sm: 1}
  - {<<: *mfma_i8, name: mfma950_i8_128x128, architectures: [gfx950], atom: m16n16k64_i8,
     stages: 2, load: direct}
  - &mfma950_f8 {<<: *mfma_f8, name: mfma950_f8_128x128, architectures: [gfx950],
     types: [float8_e4m3fn, float8_e5m2], atom: m16n16k128_f8, stages: 2, load: direct}
  - {<<: *mfma950_f8, name: mfma950_f8_256x256, block: [256, 256, 128], wave: [128, 64],
     schedule: pingpong, blocks_per_sm: 1}
  - &wmma_i8 {<<: *mfma_i8, name: wmma11_i8_128x128, family: wmma, architectures: [gfx1100],
     wave: [64, 32], atom: m16n16k16_gfx11_i8}
  - {<<: *wmma_i8, name: wmma12_i8_128x128, architectures: [gfx1201], atom: m16n16k16_gfx12_i8}
  - {<<: *wmma_i8, name: wmma12_f8_128x128, architectures: [gfx1201],
     types: [float8_e4m3fn, float8_e5m2], atom: m16n16k16_gfx12_f8}
