// The cost model's constants. tools/cost_model/fit.py fits them to a Hopper GPU, and rewrites this
// file. Other GPUs use them with their own clock, bandwidth, units and size, and `tune` corrects
// what that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 4780;
constexpr double kSplitLaunches = 12900;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 0.96;       // These five are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 1;
constexpr double kWriteShare = 0.952;
constexpr double kCachedWriteShare = 3.69;  // For what stays in that cache when the kernel ends.
constexpr double kPartialsShare = 0.752;
constexpr double kSlowPackFactor = 1.25;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0262;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.00377;   // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 43.3;  // For each multiprocessor, when all are loading.
constexpr double kQuantizeLaunch = 7520;
constexpr double kQuantizeShare = 0.778;
constexpr double kUnalignedQuantizeFactor = 1.76;  // Unaligned lines are read element by element.
constexpr double kDecodeShare = 0.976;
constexpr double kReduceLaunch = 3440;
constexpr double kPartialLatency = 2.36;
constexpr double kResultCacheShare = 0.126;  // Of the L2 cache, that holds results.
constexpr double kActivationInstructions = 35.9;

// The wgmma kernel.
constexpr double kHopperLaunch = 2740;
constexpr double kExposedStart = 663;  // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.8;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 61.2;
constexpr double kPlacedLaunch = 2830;
constexpr double kPlacedMerging = 1.13;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.323;
constexpr double kClusterMerging = 0.231;
constexpr double kEvenDrift = 0.01;      // In each step, neighbours drift apart.
constexpr double kRaggedDrift = 0.0498;  // Partial tiles hasten that.
constexpr double kDriftRows = 2.51;      // Groups of at most so many rows of tiles drift fully.
constexpr double kDriftCaches = 6.76;  // Until their lines would fill so many caches, they keep up.
constexpr double kTwoSharers = 1.59;   // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 0.722;
constexpr double kMathFactor = 1.21;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.34;
constexpr double kCoveredPromotionFactor = 1.03;
constexpr double kSplitPromotionFactor = 0.606;
constexpr double kSplitStep = 617;  // For splitting a, whatever the tile's width.
constexpr double kScalesFactor = 0.848;
constexpr double kColumnScalesFactor = 0.949;  // If b has a scale for each column.
constexpr double kPingpongFactor = 0.958;
constexpr double kLoneFactor = 1.01;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0413;  // A block waits for the slowest that it shares with.
constexpr double kGroupClusterDrag = 0.0241;
constexpr double kStep = 202;
constexpr double kClusterStep = 43.9;
constexpr double kInstruction = 1.16;
constexpr double kLineRequest = 1.75;
constexpr double kLineShared = 0.0847;
constexpr double kLineOutside = 2.04;
constexpr double kCutLine = 0.17;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.122;
constexpr double kColumnSector = 0.0192;
constexpr double kColumnStraddleFactor = 2.86;
constexpr double kStraddleFactor = 1.17;
constexpr double kCacheStoreFactor = 1.37;  // A stored byte, in loaded ones.
constexpr double kBurstFactor = 0.0251;
constexpr double kUnalignedStep = 517;
constexpr double kUnalignedLine = 16.6;
constexpr double kUnalignedLaunch = 593;
constexpr double kLoadLatency = 1900;
constexpr double kGroupLoadLatency = 2120;
constexpr double kTileStart = 948;
constexpr double kFormulaStart = 506;
constexpr double kValueStore = 11.5;  // These are for each value that a thread holds.
constexpr double kValueWide = 11.8;
constexpr double kValueNarrow = 2.24;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 16.1;
constexpr double kUnalignedRun = 3.27;
constexpr double kValueUnalignedWide = 21;
constexpr double kValueUnalignedTransposed = 57.8;
constexpr double kValueOfC = 32.4;
constexpr double kExposedCFactor = 0.783;  // With no main loop beside it, all blocks read at once.
constexpr double kValueOfTransposedC = 90.9;
constexpr double kValueOfUnalignedC = 15.4;
constexpr double kValueMirrored = 3.39;
constexpr double kValueBias = 3.78;
constexpr double kValueActivation = 9.85;
constexpr double kNarrowActivation = 225;  // For a last subtile of fewer than 64 columns.
constexpr double kValuePingpongActivation = 57.1;
constexpr double kSlabActivation = 743;
constexpr double kEpilogueCrowding = 0.642;
constexpr double kPairCrowding = 0.411;
constexpr double kManySumsFactor = 1.02;      // For an epilogue with next to no spare registers.
constexpr double kPingpongCrowding = 0.125;   // What the stores take from the other's main loop.
constexpr double kTrailingCrowding = 0.0593;  // The same, for the second of the last two tiles.
constexpr double kHiddenReadsFactor = 1.04;   // For a program that reads, in ping-pong.
constexpr double kClusterSum = 89;
constexpr double kClusterRank = 256;
constexpr double kValueShared = 25.9;
constexpr double kValueGathered = 5.26;
constexpr double kDecodedStep = 759;  // Decoders and wgmma take turns with shared memory.
constexpr double kDecodedRow = 2.58;
constexpr double kLoneDecoder = 203;
constexpr double kDecodingLaunch = 5690;
constexpr double kHeldCodesStep = 590;  // These three are for decoding into registers.
constexpr double kHeldCodesRow = 1.31;
constexpr double kHeldCodesLaunch = 3160;

// The wgmma kernel at the power limit.
constexpr double kWarmingClocks = 2700000;
constexpr double kMathEnergy = 1.9;
constexpr double kInstructionEnergy = 22.2;
constexpr double kLineEnergy = 0.0693;
constexpr double kRequestEnergy = 0.0232;
constexpr double kStoreEnergy = 0.0158;

// The decoding family.
constexpr double kFewRowsLaunch = 6950;
constexpr double kFewRowsStep = 78;
constexpr double kFewRowsCode = 0.0388;  // These two are for each weight, and each row times that.
constexpr double kFewRowsProduct = 0.000781;
constexpr double kFewRowsElement = 0.0293;  // Of a.
constexpr double kFewRowsReadFactor = 0.692;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 3000;
constexpr double kFmaLaunch = 3250;
constexpr double kFmaStart = 359;
constexpr double kBlockStart = 1250;
constexpr double kBlockLatency = 1070;
constexpr double kTwoStageStep = 1360;
constexpr double kFmaRate = 187;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 2470;
constexpr double kSplitMatrixRate = 142;
constexpr double kFloat64MatrixRate = 239;
constexpr double kFmaOperandRead = 4.39;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.0999;
constexpr double kFewWavesFactor = 0.923;  // For a multiprocessor with four waves.
constexpr double kFmaFewWavesFactor = 0.4;
constexpr double kBlockByteLoad = 0.0139;
constexpr double kFmaElementLoad = 0.0876;
constexpr double kFmaValueStore = 21.7;
constexpr double kFmaValueFinish = 35.1;
constexpr double kBlockValueStore = 5.36;
constexpr double kBlockValueFinish = 14.9;
constexpr double kBlockValueTransposed = 3.19;
constexpr double kBlockGroupFactor = 0.918;  // Blocks that find no tile hold up the others' loads.
constexpr double kBlockCrowding = 3.65;
constexpr double kFmaCrowding = 0.946;

// The unaligned family.
constexpr double kLaneLaunch = 2630;
constexpr double kPairedLaunch = 2900;
constexpr double kLaneCachedStep = 624;
constexpr double kLaneDistantStep = 309;  // Past what was prefetched.
constexpr double kLaneElementLatency = 16.6;
constexpr double kLaneFinishLatency = 1280;
constexpr double kLaneWaveStart = 12.7;
constexpr double kLaneElementIssue = 0.981;
constexpr double kLaneElementLoad = 0.631;
constexpr double kLaneValueStore = 2.18;
constexpr double kLaneValueFinish = 2.44;
constexpr double kLaneSerialShare = 1.93;
constexpr double kLaneReadFactor = 0.629;
constexpr double kPairedStep = 89.7;
constexpr double kPairedStart = 352;
constexpr double kPairedElementLatency = 10.5;
constexpr double kPairedElementIssue = 0.859;
constexpr double kPairedElementLoad = 0.432;
constexpr double kPairedShortLine = 0.329;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 4320;
constexpr double kThreadElementLoad = 0.0321;
constexpr double kThreadScatteredLoad = 0.0394;
constexpr double kThreadElementStore = 0.0514;
constexpr double kThreadTransposedStore = 0.423;
constexpr double kThreadWideStore = 0.155;
constexpr double kThreadElementFinish = 0.134;
constexpr double kThreadStart = 0.226;
constexpr double kThreadStep = 63.5;
constexpr double kThreadStepLoad = 310;
constexpr double kWaveStart = 90.7;
constexpr double kWaveStep = 1470;
constexpr double kWaveElementLoad = 0.107;
constexpr double kWaveUnalignedLoad = 0.161;
constexpr double kWaveUnalignedLatency = 1.32;
constexpr double kWaveFma = 0.0171;
constexpr double kWaveValueStore = 5.24;
constexpr double kWaveValueFinish = 79.9;
constexpr double kWaveStoreShare = 0.101;

}  // namespace tilegemm::detail
