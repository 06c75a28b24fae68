// The cost model's constants. tools/cost_model/fit.py fits them to a Hopper GPU, and rewrites this
// file. Other GPUs use them with their own clock, bandwidth, units and size, and `tune` corrects
// what that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 4680;
constexpr double kSplitLaunches = 14200;  // Its pack, and the look at its flags.
constexpr double kPackShare = 0.994;      // These five are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.966;
constexpr double kWriteShare = 0.883;
constexpr double kCachedWriteShare = 2.94;  // For what stays in that cache when the kernel ends.
constexpr double kPartialsShare = 0.766;
constexpr double kSlowPackFactor = 1.76;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0188;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.00052;  // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 44;   // For each multiprocessor, when all are loading.
constexpr double kQuantizeLaunch = 9260;
constexpr double kQuantizeShare = 0.829;
constexpr double kUnalignedQuantizeFactor = 1.66;  // Unaligned lines are read element by element.
constexpr double kDecodeShare = 1.03;
constexpr double kReduceLaunch = 3590;
constexpr double kPartialLatency = 0.261;
constexpr double kResultCacheShare = 0.146;  // Of the L2 cache, that holds results.
constexpr double kActivationInstructions = 33.4;

// The wgmma kernel.
constexpr double kHopperLaunch = 2710;
constexpr double kExposedStart = 774;    // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.852;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 98.9;
constexpr double kPlacedLaunch = 3050;
constexpr double kPlacedMerging = 0.825;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.379;
constexpr double kClusterMerging = 0.0599;
constexpr double kEvenDrift = 0.0156;    // In each step, neighbours drift apart.
constexpr double kRaggedDrift = 0.0366;  // Partial tiles hasten that.
constexpr double kDriftRows = 2.92;      // Groups of at most so many rows of tiles drift fully.
constexpr double kDriftCaches = 8.96;  // Until their lines would fill so many caches, they keep up.
constexpr double kTwoSharers = 1.55;   // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.68;
constexpr double kMathFactor = 1.19;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.1;
constexpr double kCoveredPromotionFactor = 0.937;
constexpr double kSplitPromotionFactor = 0.798;
constexpr double kSplitStep = 606;  // For splitting a, whatever the tile's width.
constexpr double kScalesFactor = 0.818;
constexpr double kScalesStep = 204;
constexpr double kScalesStart = 1310;         // A tile waits for its first scales.
constexpr double kColumnScalesFactor = 1.56;  // If b has a scale for each column.
constexpr double kPingpongFactor = 0.952;
constexpr double kLoneFactor = 1.04;    // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.016;  // A block waits for the slowest that it shares with.
constexpr double kGroupClusterDrag = 0.0177;
constexpr double kStep = 165;
constexpr double kClusterStep = 57.8;
constexpr double kInstruction = 0.841;
constexpr double kLineRequest = 1.99;
constexpr double kLineShared = 0.0198;
constexpr double kLineOutside = 1.15;
constexpr double kCutLine = 0.176;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.116;
constexpr double kColumnSector = 0.00795;
constexpr double kColumnStraddleFactor = 3.26;
constexpr double kStraddleFactor = 1.23;
constexpr double kCacheStoreFactor = 1.19;  // A stored byte, in loaded ones.
constexpr double kUnalignedStep = 429;
constexpr double kUnalignedLine = 17;
constexpr double kUnalignedLaunch = 210;
constexpr double kLoadLatency = 2020;
constexpr double kGroupLoadLatency = 2150;
constexpr double kTileStart = 736;
constexpr double kFormulaStart = 626;
constexpr double kValueStore = 14.3;  // These are for each value that a thread holds.
constexpr double kValueWide = 6.76;
constexpr double kValueNarrow = 1.74;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 15.9;
constexpr double kValueUnalignedWide = 13;
constexpr double kValueUnalignedTransposed = 69.3;
constexpr double kValueOfC = 33.7;
constexpr double kExposedCFactor = 1.12;  // With no main loop beside it, all blocks read at once.
constexpr double kValueOfTransposedC = 94.3;
constexpr double kValueOfUnalignedC = 29.7;
constexpr double kValueMirrored = 4.07;
constexpr double kValueBias = 3.17;
constexpr double kValueActivation = 16;
constexpr double kNarrowActivation = 361;  // For a last subtile of fewer than 64 columns.
constexpr double kValuePingpongActivation = 62.1;
constexpr double kSlabActivation = 498;
constexpr double kEpilogueCrowding = 0.551;
constexpr double kPairCrowding = 0.41;
constexpr double kManySumsFactor = 1.01;         // For an epilogue with next to no spare registers.
constexpr double kPingpongCrowding = 0.0831;     // What the stores take from the other's main loop.
constexpr double kTrailingCrowding = 0.0294;     // The same, for the second of the last two tiles.
constexpr double kPingpongProgramFactor = 1.05;  // With no reads to hide, a wider tile saves power.
constexpr double kHiddenReadsFactor = 1.17;      // For a program that reads, in ping-pong.
constexpr double kClusterSum = 19.4;
constexpr double kClusterRank = 195;
constexpr double kValueShared = 26.7;
constexpr double kValueGathered = 5.3;
constexpr double kDecodedStep = 738;  // Decoders and wgmma take turns with shared memory.
constexpr double kDecodedRow = 2.67;
constexpr double kLoneDecoder = 173;
constexpr double kDecodingLaunch = 4890;
constexpr double kHeldCodesStep = 590;  // These three are for decoding into registers.
constexpr double kHeldCodesRow = 1.2;
constexpr double kHeldCodesLaunch = 2820;

// The wgmma kernel at the power limit.
constexpr double kWarmingWork =
    1.68;  // Billions of multiply-adds on a multiprocessor, times bytes.
constexpr double kWarmMath = 0.168;
constexpr double kWarmInstruction = 2.87;

// The decoding family.
constexpr double kFewRowsLaunch = 6790;
constexpr double kFewRowsStep = 21.8;
constexpr double kFewRowsCode = 0.0432;  // These two are for each weight, and each row times that.
constexpr double kFewRowsProduct = 0.000545;
constexpr double kFewRowsElement = 0.0386;  // Of a.
constexpr double kFewRowsReadFactor = 0.727;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 3170;
constexpr double kFmaLaunch = 2510;
constexpr double kFmaStart = 666;
constexpr double kBlockStart = 1140;
constexpr double kBlockLatency = 1200;
constexpr double kTwoStageStep = 1560;
constexpr double kFmaRate = 183;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 2020;
constexpr double kSplitMatrixRate = 136;
constexpr double kFloat64MatrixRate = 194;
constexpr double kFmaOperandRead = 4.23;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.0594;
constexpr double kFewWavesFactor = 0.639;  // For a multiprocessor with four waves.
constexpr double kFmaFewWavesFactor = 0.422;
constexpr double kBlockByteLoad = 0.0126;
constexpr double kFmaElementLoad = 0.103;
constexpr double kFmaValueStore = 20.2;
constexpr double kFmaValueFinish = 37.7;
constexpr double kBlockValueStore = 4.89;
constexpr double kBlockValueFinish = 12.7;
constexpr double kBlockValueTransposed = 4.43;
constexpr double kBlockGroupFactor = 1.1;  // Blocks that find no tile hold up the others' loads.
constexpr double kBlockCrowding = 4.45;
constexpr double kFmaCrowding = 1.02;

// The unaligned family.
constexpr double kLaneLaunch = 2460;
constexpr double kPairedLaunch = 2980;
constexpr double kLaneCachedStep = 482;
constexpr double kLaneDistantStep = 465;  // Past what was prefetched.
constexpr double kLaneElementLatency = 13;
constexpr double kLaneFinishLatency = 1440;
constexpr double kLaneWaveStart = 13.6;
constexpr double kLaneElementIssue = 0.855;
constexpr double kLaneElementLoad = 0.643;
constexpr double kLaneValueStore = 2;
constexpr double kLaneValueFinish = 3.83;
constexpr double kLaneSerialShare = 2.29;
constexpr double kLaneReadFactor = 0.503;
constexpr double kPairedStep = 74.2;
constexpr double kPairedStart = 32.6;
constexpr double kPairedElementLatency = 9.61;
constexpr double kPairedElementIssue = 0.687;
constexpr double kPairedElementLoad = 0.473;
constexpr double kPairedShortLine = 0.428;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4320;
constexpr double kThreadElementLoad = 0.0424;
constexpr double kThreadScatteredLoad = 0.0674;
constexpr double kThreadElementStore = 0.0813;
constexpr double kThreadTransposedStore = 0.12;
constexpr double kThreadWideStore = 0.111;
constexpr double kThreadElementFinish = 0.328;
constexpr double kThreadStart = 0.851;
constexpr double kThreadStep = 100;
constexpr double kThreadStepLoad = 180;
constexpr double kWaveStart = 73;
constexpr double kWaveStep = 1350;
constexpr double kWaveElementLoad = 0.109;
constexpr double kWaveUnalignedLoad = 0.206;
constexpr double kWaveUnalignedLatency = 1.56;
constexpr double kWaveFma = 0.0191;
constexpr double kWaveValueStore = 5.34;
constexpr double kWaveValueFinish = 81.5;
constexpr double kWaveStoreShare = 0.124;

}  // namespace tilegemm::detail
