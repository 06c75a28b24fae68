// The cost model's constants. tools/cost_model/fit.py fits them to a Hopper GPU, and rewrites this
// file. Other GPUs use them with their own clock, bandwidth, units and size, and `tune` corrects
// what that gets wrong.
#pragma once

namespace tilegemm::detail {

// Any pass. Times are in clocks.
constexpr double kPassLaunch = 4870;
constexpr double kSplitLaunches = 13100;  // Its flags are cleared first, and looked at afterwards.
constexpr double kPackShare = 1.01;       // These five are of memory's peak. The L2 cache helps.
constexpr double kReadShare = 0.951;
constexpr double kWriteShare = 1.55;
constexpr double kCachedWriteShare = 1.55;  // For what stays in that cache when the kernel ends.
constexpr double kPartialsShare = 0.85;
constexpr double kSlowPackFactor = 1.72;   // For a transposition, a conversion or a transform.
constexpr double kPartialSector = 0.0252;  // A store to part of a 32-byte sector, on the whole GPU.
constexpr double kUncachedSector = 0.00396;   // The same, to a result too large for the L2 cache.
constexpr double kCacheBytesPerClock = 41.9;  // For each multiprocessor, when all are loading.
constexpr double kQuantizeLaunch = 12400;
constexpr double kQuantizeShare = 0.707;
constexpr double kUnalignedQuantizeFactor = 1.44;  // Unaligned lines are read element by element.
constexpr double kDecodeShare = 0.8;
constexpr double kReduceLaunch = 3200;
constexpr double kPartialLatency = 3.3;
constexpr double kResultCacheShare = 0.5;  // Of the L2 cache, that holds results.
constexpr double kActivationInstructions = 12;

// The wgmma kernel.
constexpr double kHopperLaunch = 2440;
constexpr double kExposedStart = 563;    // If the last kernel leaves no room to set up beside it.
constexpr double kStackingRisk = 0.613;  // That two of a kernel's blocks share, while others idle.
constexpr double kClusterBlockLaunch = 77.4;
constexpr double kPlacedLaunch = 2520;
constexpr double kPlacedMerging = 0.893;  // How far neighbours' loads of a line are served as one.
constexpr double kNeighbourMerging = 0.492;
constexpr double kClusterMerging = 0.134;
constexpr double kEvenDrift = 0.0133;    // In each step, neighbours drift apart.
constexpr double kRaggedDrift = 0.0344;  // Partial tiles hasten that.
constexpr double kDriftRows = 2.23;      // Groups of at most so many rows of tiles drift fully.
constexpr double kTwoSharers = 1.71;     // What a pair of blocks saves by loading for each other.
constexpr double kCrossingFactor = 1.1;
constexpr double kMathFactor = 1.23;  // Busy tensor cores run below the peak clock.
constexpr double kPromotionFactor = 1.13;
constexpr double kCoveredPromotionFactor = 1.05;
constexpr double kSplitPromotionFactor = 0.813;
constexpr double kSplitStep = 539;  // For splitting a, whatever the tile's width.
constexpr double kScalesFactor = 0.99;
constexpr double kColumnScalesFactor = 1.35;  // If b has a scale for each column.
constexpr double kPingpongFactor = 0.936;
constexpr double kLoneFactor = 1.06;     // For a tile of one instruction's rows.
constexpr double kClusterDrag = 0.0285;  // A block waits for the slowest that it shares with.
constexpr double kGroupClusterDrag = 0.0441;
constexpr double kStep = 184;
constexpr double kClusterStep = 41.6;
constexpr double kInstruction = 1.3;
constexpr double kLineRequest = 1.6;
constexpr double kLineShared = 0.225;
constexpr double kLineOutside = 1.34;
constexpr double kCutLine = 0.111;  // These three are for each line or sector, on the whole GPU.
constexpr double kCutDepthLine = 0.115;
constexpr double kColumnSector = 0.0153;
constexpr double kColumnStraddleFactor = 3.22;
constexpr double kStraddleFactor = 1.67;
constexpr double kCacheStoreFactor = 0.623;  // A stored byte, in loaded ones.
constexpr double kBurstFactor = 0.0418;
constexpr double kUnalignedStep = 401;
constexpr double kUnalignedLine = 14;
constexpr double kUnalignedLaunch = 459;
constexpr double kLoadLatency = 2030;
constexpr double kGroupLoadLatency = 1930;
constexpr double kTileStart = 1010;
constexpr double kFormulaStart = 587;
constexpr double kValueStore = 12;  // These are for each value that a thread holds.
constexpr double kValueWide = 21.8;
constexpr double kValueNarrow = 1.12;  // If a tile's row is not whole 128-byte lines.
constexpr double kValueUnaligned = 11.1;
constexpr double kUnalignedRun = 3.93;
constexpr double kValueUnalignedWide = 4.9;
constexpr double kValueUnalignedTransposed = 49.6;
constexpr double kValueOfC = 22.3;
constexpr double kExposedCFactor = 1.17;  // With no main loop beside it, all blocks read at once.
constexpr double kValueOfTransposedC = 62.1;
constexpr double kValueOfUnalignedC = 25.5;
constexpr double kValueMirrored = 3.2;
constexpr double kValueBias = 4.63;
constexpr double kValueActivation = 11.8;
constexpr double kNarrowActivation = 257;  // For a last subtile of fewer than 64 columns.
constexpr double kValuePingpongActivation = 54.9;
constexpr double kSlabActivation = 630;
constexpr double kEpilogueCrowding = 0.699;
constexpr double kPairCrowding = 0.409;
constexpr double kManySumsFactor = 1.07;     // For an epilogue with next to no spare registers.
constexpr double kPingpongCrowding = 0.43;   // What the stores take from the other's main loop.
constexpr double kTrailingCrowding = 0.187;  // The same, for the second of the last two tiles.
constexpr double kHiddenReadsFactor = 0.93;  // A program hides its reads better than the formula.
constexpr double kClusterSum = 78.1;
constexpr double kClusterRank = 205;
constexpr double kValueShared = 18.3;
constexpr double kValueGathered = 6.34;
constexpr double kDecodedStep = 560;  // Decoders and wgmma take turns with shared memory.
constexpr double kDecodedRow = 3.3;
constexpr double kLoneDecoder = 100;
constexpr double kDecodingLaunch = 2000;
constexpr double kHeldCodesStep = 510;  // These three are for decoding into registers.
constexpr double kHeldCodesRow = 2.9;
constexpr double kHeldCodesLaunch = 1500;

// The wgmma kernel at the power limit.
constexpr double kWarmingClocks = 500000;
constexpr double kMathEnergy = 0.8;
constexpr double kInstructionEnergy = 12;
constexpr double kLineEnergy = 0.25;
constexpr double kRequestEnergy = 0.6;
constexpr double kStoreEnergy = 0.04;

// The decoding family.
constexpr double kFewRowsLaunch = 7000;
constexpr double kFewRowsStep = 100;
constexpr double kFewRowsCode = 0.028;  // These two are for each weight, and each row times that.
constexpr double kFewRowsProduct = 0.0007;
constexpr double kFewRowsElement = 0.03;  // Of a.
constexpr double kFewRowsReadFactor = 1.1;

// The families whose threads load their own tiles.
constexpr double kBlockLaunch = 2750;
constexpr double kFmaLaunch = 2930;
constexpr double kFmaStart = 205;
constexpr double kBlockStart = 1300;
constexpr double kBlockLatency = 1630;
constexpr double kTwoStageStep = 891;
constexpr double kFmaRate = 144;  // Multiply-adds for each clock and multiprocessor.
constexpr double kMatrixRate = 1390;
constexpr double kSplitMatrixRate = 112;
constexpr double kFloat64MatrixRate = 173;
constexpr double kFmaOperandRead = 3.33;  // In multiply-adds.
constexpr double kMatrixOperandRead = 0.114;
constexpr double kFewWavesFactor = 0.0922;  // For a multiprocessor with four waves.
constexpr double kFmaFewWavesFactor = 0.0901;
constexpr double kBlockByteLoad = 0.0182;
constexpr double kFmaElementLoad = 0.104;
constexpr double kFmaValueStore = 19.2;
constexpr double kFmaValueFinish = 30.1;
constexpr double kBlockValueStore = 4.72;
constexpr double kBlockValueFinish = 7.35;
constexpr double kBlockValueTransposed = 3.06;
constexpr double kBlockGroupFactor = 1.3;  // Blocks that find no tile hold up the others' loads.
constexpr double kBlockCrowding = 5.12;
constexpr double kFmaCrowding = 1.24;

// The unaligned family.
constexpr double kLaneLaunch = 2260;
constexpr double kPairedLaunch = 2480;
constexpr double kLaneCachedStep = 638;
constexpr double kLaneDistantStep = 170;  // Past what was prefetched.
constexpr double kLaneElementLatency = 11;
constexpr double kLaneFinishLatency = 1540;
constexpr double kLaneWaveStart = 29.3;
constexpr double kLaneElementIssue = 0.89;
constexpr double kLaneElementLoad = 0.679;
constexpr double kLaneValueStore = 1.85;
constexpr double kLaneValueFinish = 2.33;
constexpr double kLaneSerialShare = 1.73;
constexpr double kLaneReadFactor = 0.581;
constexpr double kPairedStep = 59.9;
constexpr double kPairedStart = 324;
constexpr double kPairedElementLatency = 10.9;
constexpr double kPairedElementIssue = 0.764;
constexpr double kPairedElementLoad = 0.311;
constexpr double kPairedShortLine = 0.493;  // If a wave's load takes in two lines.

// The small family.
constexpr double kSmallLaunch = 3890;
constexpr double kThreadElementLoad = 0.0426;
constexpr double kThreadScatteredLoad = 0.0607;
constexpr double kThreadElementStore = 0.059;
constexpr double kThreadTransposedStore = 0.547;
constexpr double kThreadWideStore = 0.182;
constexpr double kThreadElementFinish = 0.151;
constexpr double kThreadStart = 0.432;
constexpr double kThreadStep = 115;
constexpr double kThreadStepLoad = 173;
constexpr double kWaveStart = 122;
constexpr double kWaveStep = 1850;
constexpr double kWaveElementLoad = 0.0897;
constexpr double kWaveUnalignedLoad = 0.189;
constexpr double kWaveUnalignedLatency = 1.52;
constexpr double kWaveFma = 0.0178;
constexpr double kWaveValueStore = 5.75;
constexpr double kWaveValueFinish = 101;
constexpr double kWaveStoreShare = 0.113;

}  // namespace tilegemm::detail
