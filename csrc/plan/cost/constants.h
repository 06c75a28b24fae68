// The cost model's constants. tools/cost_model/fit.py fits them to a Hopper GPU, and rewrites this
// file. Other GPUs use them with their own clock, bandwidth, units and size, and `tune` corrects
// what that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 4650;
constexpr double kSplitLaunches = 14300;  // Its pack, and the look at its flags.
constexpr double kPackShare = 0.992;      // These five are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.966;
constexpr double kWriteShare = 0.975;
constexpr double kCachedWriteShare = 2.74;  // For what stays in that cache when the kernel ends.
constexpr double kPartialsShare = 0.729;
constexpr double kSlowPackFactor = 1.83;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0227;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.000643;  // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 44.8;  // For each multiprocessor, when all are loading.
constexpr double kQuantizeLaunch = 9460;
constexpr double kQuantizeShare = 0.811;
constexpr double kUnalignedQuantizeFactor = 1.63;  // Unaligned lines are read element by element.
constexpr double kDecodeShare = 0.975;
constexpr double kReduceLaunch = 3280;
constexpr double kPartialLatency = 0.317;
constexpr double kResultCacheShare = 0.138;  // Of the L2 cache, that holds results.
constexpr double kActivationInstructions = 37.2;

// The wgmma kernel.
constexpr double kHopperLaunch = 2670;
constexpr double kExposedStart = 663;    // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.782;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 93.4;
constexpr double kPlacedLaunch = 3020;
constexpr double kPlacedMerging = 1.28;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.365;
constexpr double kClusterMerging = 0.091;
constexpr double kEvenDrift = 0.0193;    // In each step, neighbours drift apart.
constexpr double kRaggedDrift = 0.0559;  // Partial tiles hasten that.
constexpr double kDriftRows = 2.57;      // Groups of at most so many rows of tiles drift fully.
constexpr double kDriftCaches = 10.6;  // Until their lines would fill so many caches, they keep up.
constexpr double kTwoSharers = 1.64;   // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.73;
constexpr double kMathFactor = 1.19;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.12;
constexpr double kCoveredPromotionFactor = 0.966;
constexpr double kSplitPromotionFactor = 0.761;
constexpr double kSplitStep = 637;  // For splitting a, whatever the tile's width.
constexpr double kScalesFactor = 0.814;
constexpr double kScalesStep = 169;
constexpr double kScalesStart = 1310;         // A tile waits for its first scales.
constexpr double kColumnScalesFactor = 1.56;  // If b has a scale for each column.
constexpr double kPingpongFactor = 0.954;
constexpr double kLoneFactor = 1.06;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0184;  // A block waits for the slowest that it shares with.
constexpr double kGroupClusterDrag = 0.0332;
constexpr double kStep = 165;
constexpr double kClusterStep = 47.4;
constexpr double kInstruction = 0.905;
constexpr double kLineRequest = 2.03;
constexpr double kLineShared = 0.0243;
constexpr double kLineOutside = 1.43;
constexpr double kCutLine = 0.164;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.121;
constexpr double kColumnSector = 0.00854;
constexpr double kColumnStraddleFactor = 4.24;
constexpr double kStraddleFactor = 1.25;
constexpr double kCacheStoreFactor = 1.24;  // A stored byte, in loaded ones.
constexpr double kBurstFactor = 0.0049;
constexpr double kUnalignedStep = 502;
constexpr double kUnalignedLine = 19.4;
constexpr double kUnalignedLaunch = 191;
constexpr double kLoadLatency = 1840;
constexpr double kGroupLoadLatency = 2000;
constexpr double kTileStart = 835;
constexpr double kFormulaStart = 617;
constexpr double kValueStore = 15.1;  // These are for each value that a thread holds.
constexpr double kValueWide = 6.48;
constexpr double kValueNarrow = 1.81;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 17.3;
constexpr double kValueUnalignedWide = 13.4;
constexpr double kValueUnalignedTransposed = 66.1;
constexpr double kValueOfC = 30.2;
constexpr double kExposedCFactor = 0.459;  // With no main loop beside it, all blocks read at once.
constexpr double kValueOfTransposedC = 119;
constexpr double kValueOfUnalignedC = 29.8;
constexpr double kValueMirrored = 4.21;
constexpr double kValueBias = 3.12;
constexpr double kValueActivation = 17.4;
constexpr double kNarrowActivation = 338;  // For a last subtile of fewer than 64 columns.
constexpr double kValuePingpongActivation = 61.5;
constexpr double kSlabActivation = 604;
constexpr double kEpilogueCrowding = 0.55;
constexpr double kPairCrowding = 0.406;
constexpr double kManySumsFactor = 1.01;         // For an epilogue with next to no spare registers.
constexpr double kPingpongCrowding = 0.145;      // What the stores take from the other's main loop.
constexpr double kTrailingCrowding = 0.0283;     // The same, for the second of the last two tiles.
constexpr double kPingpongProgramFactor = 1.11;  // With no reads to hide, a wider tile saves power.
constexpr double kHiddenReadsFactor = 1.12;      // For a program that reads, in ping-pong.
constexpr double kClusterSum = 23.2;
constexpr double kClusterRank = 207;
constexpr double kValueShared = 26.6;
constexpr double kValueGathered = 4.48;
constexpr double kDecodedStep = 723;  // Decoders and wgmma take turns with shared memory.
constexpr double kDecodedRow = 2.74;
constexpr double kLoneDecoder = 172;
constexpr double kDecodingLaunch = 5570;
constexpr double kHeldCodesStep = 590;  // These three are for decoding into registers.
constexpr double kHeldCodesRow = 1.2;
constexpr double kHeldCodesLaunch = 2780;

// The wgmma kernel at the power limit.
constexpr double kWarmingWork =
    1.65;  // Billions of multiply-adds on a multiprocessor, times bytes.
constexpr double kWarmMath = 0.174;
constexpr double kWarmInstruction = 2.58;

// The decoding family.
constexpr double kFewRowsLaunch = 6780;
constexpr double kFewRowsStep = 25.4;
constexpr double kFewRowsCode = 0.0417;  // These two are for each weight, and each row times that.
constexpr double kFewRowsProduct = 0.000557;
constexpr double kFewRowsElement = 0.0384;  // Of a.
constexpr double kFewRowsReadFactor = 0.779;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 2960;
constexpr double kFmaLaunch = 2490;
constexpr double kFmaStart = 695;
constexpr double kBlockStart = 1360;
constexpr double kBlockLatency = 1100;
constexpr double kTwoStageStep = 1400;
constexpr double kFmaRate = 187;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 2070;
constexpr double kSplitMatrixRate = 137;
constexpr double kFloat64MatrixRate = 204;
constexpr double kFmaOperandRead = 4.34;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.0655;
constexpr double kFewWavesFactor = 0.703;  // For a multiprocessor with four waves.
constexpr double kFmaFewWavesFactor = 0.431;
constexpr double kBlockByteLoad = 0.0132;
constexpr double kFmaElementLoad = 0.101;
constexpr double kFmaValueStore = 24.3;
constexpr double kFmaValueFinish = 41.1;
constexpr double kBlockValueStore = 5.6;
constexpr double kBlockValueFinish = 15.7;
constexpr double kBlockValueTransposed = 3.96;
constexpr double kBlockGroupFactor = 1.1;  // Blocks that find no tile hold up the others' loads.
constexpr double kBlockCrowding = 3.59;
constexpr double kFmaCrowding = 0.853;

// The unaligned family.
constexpr double kLaneLaunch = 2460;
constexpr double kPairedLaunch = 3030;
constexpr double kLaneCachedStep = 509;
constexpr double kLaneDistantStep = 299;  // Past what was prefetched.
constexpr double kLaneElementLatency = 14;
constexpr double kLaneFinishLatency = 1410;
constexpr double kLaneWaveStart = 16.2;
constexpr double kLaneElementIssue = 0.809;
constexpr double kLaneElementLoad = 0.722;
constexpr double kLaneValueStore = 2;
constexpr double kLaneValueFinish = 4.16;
constexpr double kLaneSerialShare = 2.3;
constexpr double kLaneReadFactor = 0.524;
constexpr double kPairedStep = 75;
constexpr double kPairedStart = 45.2;
constexpr double kPairedElementLatency = 9.24;
constexpr double kPairedElementIssue = 0.692;
constexpr double kPairedElementLoad = 0.474;
constexpr double kPairedShortLine = 0.303;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4310;
constexpr double kThreadElementLoad = 0.0345;
constexpr double kThreadScatteredLoad = 0.0639;
constexpr double kThreadElementStore = 0.0851;
constexpr double kThreadTransposedStore = 0.153;
constexpr double kThreadWideStore = 0.129;
constexpr double kThreadElementFinish = 0.265;
constexpr double kThreadStart = 0.859;
constexpr double kThreadStep = 82.3;
constexpr double kThreadStepLoad = 198;
constexpr double kWaveStart = 88.7;
constexpr double kWaveStep = 1430;
constexpr double kWaveElementLoad = 0.104;
constexpr double kWaveUnalignedLoad = 0.206;
constexpr double kWaveUnalignedLatency = 1.63;
constexpr double kWaveFma = 0.0166;
constexpr double kWaveValueStore = 5.83;
constexpr double kWaveValueFinish = 88.9;
constexpr double kWaveStoreShare = 0.116;

}  // namespace tilegemm::detail
