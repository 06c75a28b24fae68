// The cost model's constants. tools/cost_model/fit.py fits them to an H100, and rewrites this file.
// Other GPUs use them with their own clock, bandwidth and multiprocessors, and `tune` corrects what
// that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 5190;
constexpr double kSplitLaunches = 11000;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 1.09;       // These four are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.895;
constexpr double kWriteShare = 0.965;
constexpr double kPartialsShare = 0.759;
constexpr double kSlowPackFactor = 3.29;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0195;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.0335;    // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 39.5;  // For each multiprocessor, when all are loading.
constexpr double kReduceLaunch = 4440;
constexpr double kPartialLatency = 22.2;
constexpr double kIdleGain = 0.111;  // Multiprocessors that idle leave their power to the others.

// The wgmma kernel.
constexpr double kHopperLaunch = 2440;
constexpr double kExposedStart = 533;   // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.68;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 55.6;
constexpr double kPlacedLaunch = 1970;
constexpr double kPlacedMerging = 1.36;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.984;
constexpr double kClusterMerging = 0.297;
constexpr double kEvenDrift =
    0.0151;  // In each step, neighbours drift apart. Partial tiles hasten that.
constexpr double kRaggedDrift = 0.118;
constexpr double kTwoSharers = 1.71;  // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.607;
constexpr double kMathFactor = 1.22;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.25;
constexpr double kPingpongFactor = 0.948;
constexpr double kLoneFactor = 1.06;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0381;  // A block waits for the slowest that it shares with.
constexpr double kStep = 160;
constexpr double kClusterStep = 22.3;
constexpr double kInstruction = 1.48;
constexpr double kLineRequest = 1.44;
constexpr double kLineShared = 0.327;
constexpr double kLineOutside = 1.16;
constexpr double kCutLine = 0.124;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.128;
constexpr double kColumnSector = 0.00891;
constexpr double kColumnStraddleFactor = 2.64;
constexpr double kStraddleFactor = 1.4;
constexpr double kCacheStoreFactor = 1.06;  // A stored byte, in loaded ones.
constexpr double kStrayStep = 393;
constexpr double kStrayLine = 13.3;
constexpr double kStrayLaunch = 240;
constexpr double kLoadLatency = 1640;
constexpr double kTileStart = 1060;
constexpr double kFormulaStart = 795;
constexpr double kValueStore = 6.82;  // These are for each value that a thread holds.
constexpr double kValueWide = 16.3;
constexpr double kValueNarrow = 1.01;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 15.1;
constexpr double kUnalignedRun = 34.5;
constexpr double kValueUnalignedTransposed = 17.7;
constexpr double kValueOfC = 15.5;
constexpr double kValueOfTransposedC = 155;
constexpr double kValueOfUnalignedC = 59.1;
constexpr double kValueBias = 2.33;
constexpr double kValueActivation = 11.4;
constexpr double kValuePingpongActivation = 35.7;
constexpr double kSlabActivation = 665;
constexpr double kEpilogueCrowding = 0.691;
constexpr double kPairCrowding = 0.426;
constexpr double kPingpongCrowding = 0.476;  // What the stores take from the other's main loop.
constexpr double kClusterSum = 194;
constexpr double kClusterRank = 241;
constexpr double kValueShared = 15.4;
constexpr double kValueGathered = 5.35;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 4890;
constexpr double kBlockStart = 872;
constexpr double kBlockLatency = 1280;
constexpr double kTwoStageStep = 1900;
constexpr double kFmaRate = 170;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 1660;
constexpr double kSplitMatrixRate = 148;
constexpr double kFloat64MatrixRate = 176;
constexpr double kFmaOperandRead = 2.15;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.277;
constexpr double kFewWavesFactor = 0.706;  // For a multiprocessor with four waves.
constexpr double kBlockByteLoad = 0.00943;
constexpr double kBlockElementLoad = 0.0462;
constexpr double kBlockValueStore = 19.4;
constexpr double kBlockValueFinish = 53.9;
constexpr double kBlockValueTransposed = 4.66;
constexpr double kBlockCrowding = 0.687;

// The unaligned family.
constexpr double kLaneLaunch = 2300;
constexpr double kLaneCachedStep = 389;
constexpr double kLaneDistantStep = 158;  // Past what was prefetched.
constexpr double kLaneElementLatency = 15.9;
constexpr double kLaneFinishLatency = 1510;
constexpr double kLaneWaveStart = 17.4;
constexpr double kLaneElementIssue = 1.11;
constexpr double kLaneElementLoad = 0.613;
constexpr double kLaneValueStore = 1.39;
constexpr double kLaneValueFinish = 4.05;
constexpr double kLaneSerialShare = 1.63;
constexpr double kLaneStacking = 0.271;  // Blocks do not spread evenly.
constexpr double kLaneReadFactor = 0.602;
constexpr double kPairedStep = 150;
constexpr double kPairedStart = 510;
constexpr double kPairedElementLatency = 6.93;
constexpr double kPairedElementIssue = 0.924;
constexpr double kPairedElementLoad = 0.344;
constexpr double kPairedShortLine = 0.44;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4310;
constexpr double kThreadElementLoad = 0.0394;
constexpr double kThreadScatteredLoad = 0.0749;
constexpr double kThreadElementStore = 0.068;
constexpr double kThreadWideStore = 0.261;
constexpr double kThreadElementFinish = 0.715;
constexpr double kThreadStart = 0.416;
constexpr double kThreadStep = 177;
constexpr double kThreadStepLoad = 146;
constexpr double kWaveStart = 76.9;
constexpr double kWaveStep = 1540;
constexpr double kWaveElementLoad = 0.12;
constexpr double kWaveStrayLoad = 0.106;
constexpr double kWaveStrayLatency = 0.93;
constexpr double kWaveFma = 0.0222;
constexpr double kWaveValueStore = 8.36;
constexpr double kWaveValueFinish = 96.2;
constexpr double kWaveStoreShare = 0.0599;

}  // namespace tilegemm::detail
