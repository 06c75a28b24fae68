// The cost model's constants. tools/cost_model/fit.py fits them to a Hopper GPU, and rewrites this
// file. Other GPUs use them with their own clock, bandwidth, units and size, and `tune` corrects
// what that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 4640;
constexpr double kSplitLaunches = 13400;  // Its pack, and the look at its flags.
constexpr double kPackShare = 1.01;       // These five are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.969;
constexpr double kWriteShare = 1;
constexpr double kCachedWriteShare = 3.52;  // For what stays in that cache when the kernel ends.
constexpr double kPartialsShare = 1.02;
constexpr double kSlowPackFactor = 1.52;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0223;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.00152;   // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 43.7;  // For each multiprocessor, when all are loading.
constexpr double kQuantizeLaunch = 8140;
constexpr double kQuantizeShare = 0.841;
constexpr double kUnalignedQuantizeFactor = 1.68;  // Unaligned lines are read element by element.
constexpr double kDecodeShare = 1.03;
constexpr double kReduceLaunch = 3640;
constexpr double kPartialLatency = 0.734;
constexpr double kResultCacheShare = 0.126;  // Of the L2 cache, that holds results.
constexpr double kActivationInstructions = 329;

// The wgmma kernel.
constexpr double kHopperLaunch = 2740;
constexpr double kExposedStart = 700;    // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.929;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 78.6;
constexpr double kPlacedLaunch = 2720;
constexpr double kPlacedMerging = 0.851;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.3;
constexpr double kClusterMerging = 0.506;
constexpr double kEvenDrift = 0.00648;   // In each step, neighbours drift apart.
constexpr double kRaggedDrift = 0.0244;  // Partial tiles hasten that.
constexpr double kDriftRows = 2.56;      // Groups of at most so many rows of tiles drift fully.
constexpr double kDriftCaches = 6.71;  // Until their lines would fill so many caches, they keep up.
constexpr double kTwoSharers = 1.51;   // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.76;
constexpr double kMathFactor = 1.19;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.09;
constexpr double kCoveredPromotionFactor = 0.951;
constexpr double kSplitPromotionFactor = 0.645;
constexpr double kSplitStep = 608;  // For splitting a, whatever the tile's width.
constexpr double kScalesFactor = 0.807;
constexpr double kScalesStep = 278;
constexpr double kScalesStart = 1460;         // A tile waits for its first scales.
constexpr double kColumnScalesFactor = 1.41;  // If b has a scale for each column.
constexpr double kPingpongFactor = 0.962;
constexpr double kLoneFactor = 1.09;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0368;  // A block waits for the slowest that it shares with.
constexpr double kGroupClusterDrag = 0.0319;
constexpr double kStep = 209;
constexpr double kClusterStep = 42.2;
constexpr double kInstruction = 1.03;
constexpr double kLineRequest = 2.25;
constexpr double kLineShared = 0.0402;
constexpr double kLineOutside = 1.52;
constexpr double kCutLine = 0.156;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.13;
constexpr double kColumnSector = 0.0132;
constexpr double kColumnStraddleFactor = 3.97;
constexpr double kStraddleFactor = 1.05;
constexpr double kCacheStoreFactor = 0.789;  // A stored byte, in loaded ones.
constexpr double kBurstFactor = 0.0102;
constexpr double kUnalignedStep = 627;
constexpr double kUnalignedLine = 14.8;
constexpr double kUnalignedLaunch = 278;
constexpr double kLoadLatency = 1960;
constexpr double kGroupLoadLatency = 2130;
constexpr double kTileStart = 619;
constexpr double kFormulaStart = 789;
constexpr double kValueStore = 16.8;  // These are for each value that a thread holds.
constexpr double kValueWide = 10.1;
constexpr double kValueNarrow = 1.75;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 20.4;
constexpr double kUnalignedRun = 2.01;
constexpr double kValueUnalignedWide = 11.2;
constexpr double kValueUnalignedTransposed = 63.7;
constexpr double kValueOfC = 34.2;
constexpr double kExposedCFactor = 0.651;  // With no main loop beside it, all blocks read at once.
constexpr double kValueOfTransposedC = 108;
constexpr double kValueOfUnalignedC = 14.4;
constexpr double kValueMirrored = 4.85;
constexpr double kValueBias = 2.53;
constexpr double kValueActivation = 15;
constexpr double kNarrowActivation = 327;  // For a last subtile of fewer than 64 columns.
constexpr double kValuePingpongActivation = 61.8;
constexpr double kSlabActivation = 565;
constexpr double kEpilogueCrowding = 0.47;
constexpr double kPairCrowding = 0.507;
constexpr double kManySumsFactor = 0.989;        // For an epilogue with next to no spare registers.
constexpr double kPingpongCrowding = 0.0997;     // What the stores take from the other's main loop.
constexpr double kTrailingCrowding = 0.0407;     // The same, for the second of the last two tiles.
constexpr double kPingpongProgramFactor = 1.12;  // With no reads to hide, a wider tile saves power.
constexpr double kHiddenReadsFactor = 1.02;      // For a program that reads, in ping-pong.
constexpr double kClusterSum = 48.4;
constexpr double kClusterRank = 278;
constexpr double kValueShared = 18.5;
constexpr double kValueGathered = 5.08;
constexpr double kDecodedStep = 614;  // Decoders and wgmma take turns with shared memory.
constexpr double kDecodedRow = 2.46;
constexpr double kLoneDecoder = 151;
constexpr double kDecodingLaunch = 5580;
constexpr double kHeldCodesStep = 574;  // These three are for decoding into registers.
constexpr double kHeldCodesRow = 1.15;
constexpr double kHeldCodesLaunch = 2900;

// The wgmma kernel at the power limit.
constexpr double kWarmingWork =
    1.46;  // Billions of multiply-adds on a multiprocessor, times bytes.
constexpr double kWarmMath = 0.201;
constexpr double kWarmInstruction = 0.589;

// The decoding family.
constexpr double kFewRowsLaunch = 6740;
constexpr double kFewRowsStep = 48.5;
constexpr double kFewRowsCode = 0.042;  // These two are for each weight, and each row times that.
constexpr double kFewRowsProduct = 0.000568;
constexpr double kFewRowsElement = 0.0351;  // Of a.
constexpr double kFewRowsReadFactor = 0.661;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 3650;
constexpr double kFmaLaunch = 2950;
constexpr double kFmaStart = 397;
constexpr double kBlockStart = 964;
constexpr double kBlockLatency = 1100;
constexpr double kTwoStageStep = 1770;
constexpr double kFmaRate = 201;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 2320;
constexpr double kSplitMatrixRate = 140;
constexpr double kFloat64MatrixRate = 210;
constexpr double kFmaOperandRead = 4.67;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.0811;
constexpr double kFewWavesFactor = 0.669;  // For a multiprocessor with four waves.
constexpr double kFmaFewWavesFactor = 0.506;
constexpr double kBlockByteLoad = 0.0144;
constexpr double kFmaElementLoad = 0.0904;
constexpr double kFmaValueStore = 17.4;
constexpr double kFmaValueFinish = 20.9;
constexpr double kBlockValueStore = 9.24;
constexpr double kBlockValueFinish = 13.6;
constexpr double kBlockValueTransposed = 3.62;
constexpr double kBlockGroupFactor = 1.08;  // Blocks that find no tile hold up the others' loads.
constexpr double kBlockCrowding = 3.04;
constexpr double kFmaCrowding = 1.44;

// The unaligned family.
constexpr double kLaneLaunch = 2450;
constexpr double kPairedLaunch = 2910;
constexpr double kLaneCachedStep = 405;
constexpr double kLaneDistantStep = 192;  // Past what was prefetched.
constexpr double kLaneElementLatency = 22.5;
constexpr double kLaneFinishLatency = 1280;
constexpr double kLaneWaveStart = 6.16;
constexpr double kLaneElementIssue = 0.718;
constexpr double kLaneElementLoad = 0.649;
constexpr double kLaneValueStore = 1.77;
constexpr double kLaneValueFinish = 1.75;
constexpr double kLaneSerialShare = 2.8;
constexpr double kLaneReadFactor = 0.47;
constexpr double kPairedStep = 98.7;
constexpr double kPairedStart = 178;
constexpr double kPairedElementLatency = 8.14;
constexpr double kPairedElementIssue = 0.598;
constexpr double kPairedElementLoad = 0.397;
constexpr double kPairedShortLine = 0.302;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 3630;
constexpr double kThreadElementLoad = 0.0243;
constexpr double kThreadScatteredLoad = 0.0395;
constexpr double kThreadElementStore = 0.0983;
constexpr double kThreadTransposedStore = 0.768;
constexpr double kThreadWideStore = 0.137;
constexpr double kThreadElementFinish = 0.115;
constexpr double kThreadStart = 0.125;
constexpr double kThreadStep = 28;
constexpr double kThreadStepLoad = 222;
constexpr double kWaveStart = 86.5;
constexpr double kWaveStep = 1730;
constexpr double kWaveElementLoad = 0.114;
constexpr double kWaveUnalignedLoad = 0.19;
constexpr double kWaveUnalignedLatency = 1.12;
constexpr double kWaveFma = 0.0236;
constexpr double kWaveValueStore = 7.06;
constexpr double kWaveValueFinish = 83.6;
constexpr double kWaveStoreShare = 0.103;

}  // namespace tilegemm::detail
