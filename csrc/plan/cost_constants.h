// The cost model's constants. tools/cost_model/fit.py fits them to an H100, and rewrites this file.
// Other GPUs use them with their own clock, bandwidth and multiprocessors, and `tune` corrects what
// that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 5210;
constexpr double kSplitLaunches = 11000;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 1.08;       // These four are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.895;
constexpr double kWriteShare = 0.947;
constexpr double kPartialsShare = 0.754;
constexpr double kSlowPackFactor = 3.26;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0194;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.0338;    // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 39.2;  // For each multiprocessor, when all are loading.
constexpr double kReduceLaunch = 4450;
constexpr double kPartialLatency = 22.3;
constexpr double kIdleGain = 0.0952;  // Multiprocessors that idle leave their power to the others.

// The wgmma kernel.
constexpr double kHopperLaunch = 2400;
constexpr double kExposedStart = 532;   // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.69;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 57.4;
constexpr double kPlacedLaunch = 1960;
constexpr double kPlacedMerging = 1.21;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.932;
constexpr double kClusterMerging = 0.287;
constexpr double kEvenDrift =
    0.0128;  // In each step, neighbours drift apart. Partial tiles hasten that.
constexpr double kRaggedDrift = 0.113;
constexpr double kTwoSharers = 1.71;  // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.606;
constexpr double kMathFactor = 1.22;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.25;
constexpr double kPingpongFactor = 0.948;
constexpr double kLoneFactor = 1.06;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0395;  // A block waits for the slowest that it shares with.
constexpr double kStep = 161;
constexpr double kClusterStep = 22.4;
constexpr double kInstruction = 1.53;
constexpr double kLineRequest = 1.45;
constexpr double kLineShared = 0.323;
constexpr double kLineOutside = 1.18;
constexpr double kCutLine = 0.124;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.129;
constexpr double kColumnSector = 0.00898;
constexpr double kColumnStraddleFactor = 2.6;
constexpr double kStraddleFactor = 1.39;
constexpr double kCacheStoreFactor = 1.1;  // A stored byte, in loaded ones.
constexpr double kStrayStep = 399;
constexpr double kStrayLine = 13.3;
constexpr double kStrayLaunch = 230;
constexpr double kLoadLatency = 1660;
constexpr double kTileStart = 1100;
constexpr double kFormulaStart = 776;
constexpr double kValueStore = 6.93;  // These are for each value that a thread holds.
constexpr double kValueWide = 16.8;
constexpr double kValueNarrow = 1.14;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 15.9;
constexpr double kUnalignedRun = 34.8;
constexpr double kValueUnalignedTransposed = 18.6;
constexpr double kValueOfC = 15.7;
constexpr double kValueOfTransposedC = 159;
constexpr double kValueOfUnalignedC = 60;
constexpr double kValueBias = 2.09;
constexpr double kValueActivation = 14.7;
constexpr double kValuePingpongActivation = 32.1;
constexpr double kSlabActivation = 488;
constexpr double kEpilogueCrowding = 0.601;
constexpr double kPairCrowding = 0.411;
constexpr double kPingpongCrowding = 0.376;  // What an epilogue takes from the other's main loop.
constexpr double kClusterSum = 190;
constexpr double kClusterRank = 243;
constexpr double kValueShared = 15.8;
constexpr double kValueGathered = 5.28;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 4780;
constexpr double kBlockStart = 975;
constexpr double kBlockLatency = 1280;
constexpr double kTwoStageStep = 1910;
constexpr double kFmaRate = 171;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 1680;
constexpr double kSplitMatrixRate = 149;
constexpr double kFloat64MatrixRate = 177;
constexpr double kFmaOperandRead = 2.11;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.286;
constexpr double kFewWavesFactor = 0.713;  // For a multiprocessor with four waves.
constexpr double kBlockByteLoad = 0.00961;
constexpr double kBlockElementLoad = 0.0478;
constexpr double kBlockValueStore = 19.8;
constexpr double kBlockValueFinish = 55;
constexpr double kBlockValueTransposed = 4.86;
constexpr double kBlockCrowding = 0.66;

// The unaligned family.
constexpr double kLaneLaunch = 2300;
constexpr double kLaneCachedStep = 391;
constexpr double kLaneDistantStep = 161;  // Past what was prefetched.
constexpr double kLaneElementLatency = 15.9;
constexpr double kLaneFinishLatency = 1510;
constexpr double kLaneWaveStart = 17.7;
constexpr double kLaneElementIssue = 1.13;
constexpr double kLaneElementLoad = 0.626;
constexpr double kLaneValueStore = 1.41;
constexpr double kLaneValueFinish = 4.09;
constexpr double kLaneSerialShare = 1.6;
constexpr double kLaneStacking = 0.27;  // Blocks do not spread evenly.
constexpr double kLaneReadFactor = 0.603;
constexpr double kPairedStep = 153;
constexpr double kPairedStart = 512;
constexpr double kPairedElementLatency = 6.93;
constexpr double kPairedElementIssue = 0.94;
constexpr double kPairedElementLoad = 0.351;
constexpr double kPairedShortLine = 0.445;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4270;
constexpr double kThreadElementLoad = 0.0392;
constexpr double kThreadScatteredLoad = 0.0691;
constexpr double kThreadElementStore = 0.0675;
constexpr double kThreadWideStore = 0.291;
constexpr double kThreadElementFinish = 0.714;
constexpr double kThreadStart = 0.45;
constexpr double kThreadStep = 179;
constexpr double kThreadStepLoad = 146;
constexpr double kWaveStart = 75.6;
constexpr double kWaveStep = 1550;
constexpr double kWaveElementLoad = 0.123;
constexpr double kWaveStrayLoad = 0.109;
constexpr double kWaveStrayLatency = 0.959;
constexpr double kWaveFma = 0.0221;
constexpr double kWaveValueStore = 9.19;
constexpr double kWaveValueFinish = 98.5;
constexpr double kWaveStoreShare = 0.0576;

}  // namespace tilegemm::detail
