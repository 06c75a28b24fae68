// The cost model's constants. tools/cost_model/fit.py fits them to an H100, and rewrites this file.
// Other GPUs use them with their own clock, bandwidth and multiprocessors, and `tune` corrects what
// that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 5160;
constexpr double kSplitLaunches = 11000;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 1.07;       // These four are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.895;
constexpr double kWriteShare = 1.01;
constexpr double kPartialsShare = 0.77;
constexpr double kSlowPackFactor = 3.17;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0233;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.0358;    // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 35.7;  // For each multiprocessor, when all are loading.
constexpr double kReduceLaunch = 4440;
constexpr double kPartialLatency = 21.1;
constexpr double kIdleGain = 0.104;  // Multiprocessors that idle leave their power to the others.

// The wgmma kernel.
constexpr double kHopperLaunch = 2350;
constexpr double kExposedStart = 537;   // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.69;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 60;
constexpr double kPlacedLaunch = 1890;
constexpr double kPlacedMerging = 1.04;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 1.4;
constexpr double kClusterMerging = 0.481;
constexpr double kEvenDrift =
    0.008;  // In each step, neighbours drift apart. Partial tiles hasten that.
constexpr double kRaggedDrift = 0.038;
constexpr double kTwoSharers = 1.79;  // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.622;
constexpr double kMathFactor = 1.19;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.26;
constexpr double kPingpongFactor = 0.935;
constexpr double kLoneFactor = 1.07;   // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.04;  // A block waits for the slowest that it shares with.
constexpr double kStep = 161;
constexpr double kClusterStep = 21.5;
constexpr double kInstruction = 1.59;
constexpr double kLineRequest = 1.36;
constexpr double kLineShared = 0.345;
constexpr double kLineOutside = 1.21;
constexpr double kCutLine = 0.129;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.128;
constexpr double kColumnSector = 0.0085;
constexpr double kColumnStraddleFactor = 2.51;
constexpr double kStraddleFactor = 1.39;
constexpr double kCacheStoreFactor = 1.15;  // A stored byte, in loaded ones.
constexpr double kStrayStep = 372;
constexpr double kStrayLine = 13.7;
constexpr double kStrayLaunch = 203;
constexpr double kLoadLatency = 1560;
constexpr double kTileStart = 1110;
constexpr double kFormulaStart = 783;
constexpr double kValueStore = 7.5;  // These are for each value that a thread holds.
constexpr double kValueWide = 16.9;
constexpr double kValueNarrow = 1.44;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 18.2;
constexpr double kUnalignedRun = 41.3;
constexpr double kValueUnalignedTransposed = 18.7;
constexpr double kValueOfC = 17.4;
constexpr double kValueOfTransposedC = 147;
constexpr double kValueOfUnalignedC = 59.6;
constexpr double kValueBias = 2.32;
constexpr double kValueActivation = 15;
constexpr double kValuePingpongActivation = 30;
constexpr double kSlabActivation = 490;
constexpr double kEpilogueCrowding = 0.592;
constexpr double kPairCrowding = 0.432;
constexpr double kPingpongCrowding = 0.436;  // What an epilogue takes from the other's main loop.
constexpr double kClusterSum = 192;
constexpr double kClusterRank = 234;
constexpr double kValueShared = 15.7;
constexpr double kValueGathered = 5.27;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 4480;
constexpr double kBlockStart = 1130;
constexpr double kBlockLatency = 1250;
constexpr double kTwoStageStep = 1900;
constexpr double kFmaRate = 165;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 1650;
constexpr double kSplitMatrixRate = 143;
constexpr double kFloat64MatrixRate = 175;
constexpr double kFmaOperandRead = 1.96;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.296;
constexpr double kFewWavesFactor = 0.711;  // For a multiprocessor with four waves.
constexpr double kBlockByteLoad = 0.00998;
constexpr double kBlockElementLoad = 0.0487;
constexpr double kBlockValueStore = 18.7;
constexpr double kBlockValueFinish = 59.2;
constexpr double kBlockValueTransposed = 5.09;
constexpr double kBlockCrowding = 0.633;

// The unaligned family.
constexpr double kLaneLaunch = 2240;
constexpr double kLaneCachedStep = 380;
constexpr double kLaneDistantStep = 154;  // Past what was prefetched.
constexpr double kLaneElementLatency = 15.7;
constexpr double kLaneFinishLatency = 1500;
constexpr double kLaneWaveStart = 17.6;
constexpr double kLaneElementIssue = 1.02;
constexpr double kLaneElementLoad = 0.606;
constexpr double kLaneValueStore = 1.31;
constexpr double kLaneValueFinish = 3.87;
constexpr double kLaneSerialShare = 1.78;
constexpr double kLaneStacking = 0.3;  // Blocks do not spread evenly.
constexpr double kLaneReadFactor = 0.62;
constexpr double kPairedStep = 152;
constexpr double kPairedStart = 496;
constexpr double kPairedElementLatency = 6.09;
constexpr double kPairedElementIssue = 0.87;
constexpr double kPairedElementLoad = 0.325;
constexpr double kPairedShortLine = 0.423;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4080;
constexpr double kThreadElementLoad = 0.0412;
constexpr double kThreadScatteredLoad = 0.0622;
constexpr double kThreadElementStore = 0.0892;
constexpr double kThreadWideStore = 0.34;
constexpr double kThreadElementFinish = 0.671;
constexpr double kThreadStart = 0.541;
constexpr double kThreadStep = 176;
constexpr double kThreadStepLoad = 149;
constexpr double kWaveStart = 78.7;
constexpr double kWaveStep = 1560;
constexpr double kWaveElementLoad = 0.129;
constexpr double kWaveStrayLoad = 0.123;
constexpr double kWaveStrayLatency = 1.04;
constexpr double kWaveFma = 0.0215;
constexpr double kWaveValueStore = 11;
constexpr double kWaveValueFinish = 103;
constexpr double kWaveStoreShare = 0.0475;

}  // namespace tilegemm::detail
