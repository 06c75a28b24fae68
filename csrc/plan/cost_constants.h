// The cost model's constants. tools/cost_model/fit.py fits them to a Hopper GPU, and rewrites this
// file. Other GPUs use them with their own clock, bandwidth, units and size, and `tune` corrects
// what that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 5180;
constexpr double kSplitLaunches = 11200;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 1.08;       // These four are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.893;
constexpr double kWriteShare = 0.922;
constexpr double kPartialsShare = 0.78;
constexpr double kSlowPackFactor = 3.22;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0183;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.0287;  // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 39;  // For each multiprocessor, when all are loading.
constexpr double kQuantizeLaunch = 7000;
constexpr double kQuantizeShare = 0.75;
constexpr double kStrayQuantizeFactor = 2;  // Unaligned lines are read element by element.
constexpr double kReduceLaunch = 2940;
constexpr double kPartialLatency = 18.4;
constexpr double kIdleGain = 0.0844;  // Multiprocessors that idle leave their power to the others.

// The wgmma kernel.
constexpr double kHopperLaunch = 2440;
constexpr double kExposedStart = 539;    // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.727;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 53.7;
constexpr double kPlacedLaunch = 1970;
constexpr double kPlacedMerging = 1.44;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 1.04;
constexpr double kClusterMerging = 0.343;
constexpr double kEvenDrift =
    0.0153;  // In each step, neighbours drift apart. Partial tiles hasten that.
constexpr double kRaggedDrift = 0.132;
constexpr double kDriftRows = 2;      // Groups of at most so many rows of tiles drift fully.
constexpr double kTwoSharers = 1.72;  // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.563;
constexpr double kMathFactor = 1.22;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.18;
constexpr double kCoveredPromotionFactor = 1.1;
constexpr double kSplitPromotionFactor = 0.825;
constexpr double kSplitStep = 526;  // For splitting a, whatever the tile's width.
constexpr double kScalesFactor = 1.1;
constexpr double kColumnScalesFactor = 1.35;  // If b has a scale for each column.
constexpr double kPingpongFactor = 0.942;
constexpr double kLoneFactor = 1.05;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0343;  // A block waits for the slowest that it shares with.
constexpr double kStep = 162;
constexpr double kClusterStep = 21.7;
constexpr double kInstruction = 1.38;
constexpr double kLineRequest = 1.47;
constexpr double kLineShared = 0.325;
constexpr double kLineOutside = 1.14;
constexpr double kCutLine = 0.124;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.129;
constexpr double kColumnSector = 0.00955;
constexpr double kColumnStraddleFactor = 2.64;
constexpr double kStraddleFactor = 1.39;
constexpr double kCacheStoreFactor = 0.887;  // A stored byte, in loaded ones.
constexpr double kBurstFactor = 0.108;
constexpr double kStrayStep = 399;
constexpr double kStrayLine = 13.4;
constexpr double kStrayLaunch = 137;
constexpr double kLoadLatency = 1700;
constexpr double kTileStart = 1040;
constexpr double kFormulaStart = 826;
constexpr double kValueStore = 7.21;  // These are for each value that a thread holds.
constexpr double kValueWide = 12.9;
constexpr double kValueNarrow = 0.695;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 13;
constexpr double kUnalignedRun = 5.88;
constexpr double kValueUnalignedTransposed = 38.2;
constexpr double kValueOfC = 20;
constexpr double kValueOfTransposedC = 161;
constexpr double kValueOfUnalignedC = 57;
constexpr double kValueMirrored = 27;
constexpr double kValueBias = 2.26;
constexpr double kValueActivation = 10.5;
constexpr double kValuePingpongActivation = 36.9;
constexpr double kSlabActivation = 681;
constexpr double kEpilogueCrowding = 0.649;
constexpr double kSpillFactor = 2;  // Three consumers lack the registers to quantise 3 results.
constexpr double kPairCrowding = 0.42;
constexpr double kPingpongCrowding = 0.459;  // What the stores take from the other's main loop.
constexpr double kClusterSum = 226;
constexpr double kClusterRank = 242;
constexpr double kValueShared = 14.8;
constexpr double kValueGathered = 5.79;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 4000;
constexpr double kFmaLaunch = 3430;
constexpr double kBlockStart = 134;
constexpr double kBlockLatency = 1120;
constexpr double kTwoStageStep = 1080;
constexpr double kFmaRate = 199;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 1630;
constexpr double kSplitMatrixRate = 146;
constexpr double kFloat64MatrixRate = 165;
constexpr double kFmaOperandRead = 4.37;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.123;
constexpr double kFewWavesFactor = 0.152;  // For a multiprocessor with four waves.
constexpr double kBlockByteLoad = 0.0177;
constexpr double kBlockElementLoad = 0.104;
constexpr double kFmaValueStore = 15.8;
constexpr double kBlockValueStore = 12;
constexpr double kBlockValueFinish = 19.2;
constexpr double kBlockValueTransposed = 4.37;
constexpr double kBlockGroupFactor = 1.15;  // Blocks that find no tile hold up the others' loads.
constexpr double kBlockStacking = 0.224;    // Blocks do not spread evenly.
constexpr double kBlockCrowding = 1.72;

// The unaligned family.
constexpr double kLaneLaunch = 2150;
constexpr double kLaneCachedStep = 440;
constexpr double kLaneDistantStep = 239;  // Past what was prefetched.
constexpr double kLaneElementLatency = 14.5;
constexpr double kLaneFinishLatency = 1220;
constexpr double kLaneWaveStart = 16.3;
constexpr double kLaneElementIssue = 1.02;
constexpr double kLaneElementLoad = 0.693;
constexpr double kLaneValueStore = 1.81;
constexpr double kLaneValueFinish = 2.24;
constexpr double kLaneSerialShare = 1.73;
constexpr double kLaneStacking = 0.274;
constexpr double kLaneReadFactor = 0.561;
constexpr double kPairedStep = 113;
constexpr double kPairedStart = 505;
constexpr double kPairedElementLatency = 8.37;
constexpr double kPairedElementIssue = 0.931;
constexpr double kPairedElementLoad = 0.345;
constexpr double kPairedShortLine = 0.382;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4160;
constexpr double kThreadElementLoad = 0.0301;
constexpr double kThreadScatteredLoad = 0.0553;
constexpr double kThreadElementStore = 0.109;
constexpr double kThreadTransposedStore = 0.0942;
constexpr double kThreadWideStore = 0.482;
constexpr double kThreadElementFinish = 0.269;
constexpr double kThreadStart = 0.284;
constexpr double kThreadStep = 209;
constexpr double kThreadStepLoad = 132;
constexpr double kWaveStart = 98.9;
constexpr double kWaveStep = 1670;
constexpr double kWaveElementLoad = 0.0797;
constexpr double kWaveStrayLoad = 0.191;
constexpr double kWaveStrayLatency = 1.39;
constexpr double kWaveFma = 0.0209;
constexpr double kWaveValueStore = 4.28;
constexpr double kWaveValueFinish = 105;
constexpr double kWaveStoreShare = 0.0836;

}  // namespace tilegemm::detail
