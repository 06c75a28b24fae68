// The cost model's constants. tools/cost_model/fit.py fits them to an H100, and rewrites this file.
// Other GPUs use them with their own clock, bandwidth and multiprocessors, and `tune` corrects what
// that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 5180;
constexpr double kSplitLaunches = 11200;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 1.07;       // These four are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.889;
constexpr double kWriteShare = 0.963;
constexpr double kPartialsShare = 0.775;
constexpr double kSlowPackFactor = 3.27;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0186;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.0296;    // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 38.6;  // For each multiprocessor, when all are loading.
constexpr double kReduceLaunch = 3290;
constexpr double kPartialLatency = 18.4;
constexpr double kIdleGain = 0.0716;  // Multiprocessors that idle leave their power to the others.

// The wgmma kernel.
constexpr double kHopperLaunch = 2460;
constexpr double kExposedStart = 528;    // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.682;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 53.2;
constexpr double kPlacedLaunch = 2010;
constexpr double kPlacedMerging = 1.41;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 1.08;
constexpr double kClusterMerging = 0.301;
constexpr double kEvenDrift =
    0.015;  // In each step, neighbours drift apart. Partial tiles hasten that.
constexpr double kRaggedDrift = 0.12;
constexpr double kTwoSharers = 1.7;  // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.597;
constexpr double kMathFactor = 1.19;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.25;
constexpr double kPingpongFactor = 0.94;
constexpr double kLoneFactor = 1.06;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0456;  // A block waits for the slowest that it shares with.
constexpr double kStep = 162;
constexpr double kClusterStep = 22.2;
constexpr double kInstruction = 1.42;
constexpr double kLineRequest = 1.45;
constexpr double kLineShared = 0.321;
constexpr double kLineOutside = 1.17;
constexpr double kCutLine = 0.125;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.127;
constexpr double kColumnSector = 0.00911;
constexpr double kColumnStraddleFactor = 2.59;
constexpr double kStraddleFactor = 1.38;
constexpr double kCacheStoreFactor = 0.946;  // A stored byte, in loaded ones.
constexpr double kStrayStep = 384;
constexpr double kStrayLine = 13.8;
constexpr double kStrayLaunch = 274;
constexpr double kLoadLatency = 1670;
constexpr double kTileStart = 1030;
constexpr double kFormulaStart = 819;
constexpr double kValueStore = 7.61;  // These are for each value that a thread holds.
constexpr double kValueWide = 14.3;
constexpr double kValueNarrow = 0.855;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 14.7;
constexpr double kUnalignedRun = 35.3;
constexpr double kValueUnalignedTransposed = 17.7;
constexpr double kValueOfC = 15.8;
constexpr double kValueOfTransposedC = 158;
constexpr double kValueOfUnalignedC = 57.6;
constexpr double kValueBias = 2.11;
constexpr double kValueActivation = 10.5;
constexpr double kValuePingpongActivation = 36.7;
constexpr double kSlabActivation = 684;
constexpr double kEpilogueCrowding = 0.672;
constexpr double kPairCrowding = 0.43;
constexpr double kPingpongCrowding = 0.501;  // What the stores take from the other's main loop.
constexpr double kClusterSum = 206;
constexpr double kClusterRank = 245;
constexpr double kValueShared = 15.1;
constexpr double kValueGathered = 5.4;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 4910;
constexpr double kBlockStart = 877;
constexpr double kBlockLatency = 1260;
constexpr double kTwoStageStep = 1850;
constexpr double kFmaRate = 168;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 1610;
constexpr double kSplitMatrixRate = 145;
constexpr double kFloat64MatrixRate = 166;
constexpr double kFmaOperandRead = 2.18;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.268;
constexpr double kFewWavesFactor = 0.666;  // For a multiprocessor with four waves.
constexpr double kBlockByteLoad = 0.00905;
constexpr double kBlockElementLoad = 0.0451;
constexpr double kBlockValueStore = 19.3;
constexpr double kBlockValueFinish = 52.1;
constexpr double kBlockValueTransposed = 4.6;
constexpr double kBlockCrowding = 0.719;

// The unaligned family.
constexpr double kLaneLaunch = 2270;
constexpr double kLaneCachedStep = 396;
constexpr double kLaneDistantStep = 152;  // Past what was prefetched.
constexpr double kLaneElementLatency = 15.8;
constexpr double kLaneFinishLatency = 1520;
constexpr double kLaneWaveStart = 18.2;
constexpr double kLaneElementIssue = 1.11;
constexpr double kLaneElementLoad = 0.664;
constexpr double kLaneValueStore = 1.42;
constexpr double kLaneValueFinish = 4.19;
constexpr double kLaneSerialShare = 1.6;
constexpr double kLaneStacking = 0.286;  // Blocks do not spread evenly.
constexpr double kLaneReadFactor = 0.611;
constexpr double kPairedStep = 141;
constexpr double kPairedStart = 510;
constexpr double kPairedElementLatency = 7.13;
constexpr double kPairedElementIssue = 0.932;
constexpr double kPairedElementLoad = 0.354;
constexpr double kPairedShortLine = 0.432;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4310;
constexpr double kThreadElementLoad = 0.0387;
constexpr double kThreadScatteredLoad = 0.0815;
constexpr double kThreadElementStore = 0.066;
constexpr double kThreadWideStore = 0.257;
constexpr double kThreadElementFinish = 0.694;
constexpr double kThreadStart = 0.407;
constexpr double kThreadStep = 172;
constexpr double kThreadStepLoad = 149;
constexpr double kWaveStart = 77.3;
constexpr double kWaveStep = 1540;
constexpr double kWaveElementLoad = 0.12;
constexpr double kWaveStrayLoad = 0.108;
constexpr double kWaveStrayLatency = 0.909;
constexpr double kWaveFma = 0.0222;
constexpr double kWaveValueStore = 8.15;
constexpr double kWaveValueFinish = 95;
constexpr double kWaveStoreShare = 0.0609;

}  // namespace tilegemm::detail
