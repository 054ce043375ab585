#pragma once

#include <array>

// Every cause that a finding can name. The ids are stable, and docs/causes.md has each one's fix.
namespace qparity::cause {

// State
inline constexpr char kStartValues[] = "start-values";
inline constexpr char kStateNotStored[] = "state-not-stored";
inline constexpr char kStatisticsTrained[] = "statistics-trained";
inline constexpr char kNotInCheckpoint[] = "not-in-checkpoint";

// Observers
inline constexpr char kUpdatedInEval[] = "observer-updated-in-eval";
inline constexpr char kNotUpdated[] = "observer-not-updated";
inline constexpr char kUpdatedTwice[] = "observer-updated-twice";
inline constexpr char kSwitchMistimed[] = "switch-mistimed";
inline constexpr char kMovingRate[] = "moving-rate";
inline constexpr char kRangeIncludesZero[] = "range-includes-zero";
inline constexpr char kScaleFormula[] = "scale-formula";

// Rounding
inline constexpr char kLeftInFloat[] = "left-in-float";
inline constexpr char kStaleScale[] = "stale-scale";
inline constexpr char kTieRounding[] = "tie-rounding";
inline constexpr char kRoundingMode[] = "rounding-mode";
inline constexpr char kLevelRange[] = "level-range";
inline constexpr char kClampMissing[] = "clamp-missing";
inline constexpr char kInfinity[] = "infinity-not-clamped";
inline constexpr char kUndeclaredArithmetic[] = "undeclared-arithmetic";

// Low-bit formats
inline constexpr char kElementType[] = "element-type";
inline constexpr char kScaleRounding[] = "scale-rounding";
inline constexpr char kScaleType[] = "scale-type";
inline constexpr char kScalingOrder[] = "scaling-order";
inline constexpr char kOverflowRule[] = "overflow-rule";
inline constexpr char kSubnormals[] = "subnormals";
inline constexpr char kZeroBlock[] = "zero-block";
inline constexpr char kAmaxHistory[] = "amax-history";
inline constexpr char kRoundingBias[] = "rounding-bias";
inline constexpr char kOtherFormat[] = "other-format";

// Gradients
inline constexpr char kGradientDropped[] = "gradient-dropped";
inline constexpr char kGradientClipped[] = "gradient-clipped";
inline constexpr char kGradientNotClipped[] = "gradient-not-clipped";
inline constexpr char kGradientScaled[] = "gradient-scaled";
inline constexpr char kPartDropped[] = "gradient-part-dropped";

// Layers and rewrites
inline constexpr char kAttributeChanged[] = "attribute-changed";
inline constexpr char kModeFrozen[] = "mode-frozen";
inline constexpr char kExclusionMissed[] = "exclusion-missed";
inline constexpr char kHookLost[] = "hook-lost";
inline constexpr char kHookRanTwice[] = "hook-ran-twice";
inline constexpr char kHookMoved[] = "hook-moved";

// Kernels and compilers
inline constexpr char kOperandScaled[] = "operand-scaled";
inline constexpr char kLowPrecision[] = "low-precision";
inline constexpr char kSumCutShort[] = "sum-cut-short";
inline constexpr char kBiasDropped[] = "bias-dropped";
inline constexpr char kWrongOperand[] = "wrong-operand";
inline constexpr char kBufferReused[] = "buffer-reused";
inline constexpr char kCallsMerged[] = "stateful-calls-merged";
inline constexpr char kMaskRedrawn[] = "mask-redrawn";

// Optimizers
inline constexpr char kOptimizerSetting[] = "optimizer-setting";
inline constexpr char kOptimizerFormula[] = "optimizer-formula";
inline constexpr char kOptimizerStateLost[] = "optimizer-state-lost";
inline constexpr char kUpdateSkipped[] = "update-skipped";

// Deployed models
inline constexpr char kZeroPoint[] = "zero-point";
inline constexpr char kScaleAxis[] = "scale-axis";
inline constexpr char kGroupSize[] = "group-size";
inline constexpr char kExtraQuantizer[] = "extra-quantizer";
inline constexpr char kNormFolded[] = "norm-folded";
inline constexpr char kBiasChanged[] = "bias-changed";
inline constexpr char kOpDropped[] = "op-dropped";
inline constexpr char kAdapterMerged[] = "adapter-merged";
inline constexpr char kSaturation[] = "int8-saturation";

// One model alone
inline constexpr char kNotRepeatable[] = "not-repeatable";
inline constexpr char kQuantizerNotCalled[] = "quantizer-not-called";

// Many ranks
inline constexpr char kNotSynchronized[] = "not-synchronized";
inline constexpr char kGradientNotReduced[] = "gradient-not-reduced";

// Two separate runs
inline constexpr char kSettingsDiffer[] = "settings-differ";

inline constexpr std::array kAll = {kStartValues,
                                    kStateNotStored,
                                    kStatisticsTrained,
                                    kNotInCheckpoint,
                                    kUpdatedInEval,
                                    kNotUpdated,
                                    kUpdatedTwice,
                                    kSwitchMistimed,
                                    kMovingRate,
                                    kRangeIncludesZero,
                                    kScaleFormula,
                                    kLeftInFloat,
                                    kStaleScale,
                                    kTieRounding,
                                    kRoundingMode,
                                    kLevelRange,
                                    kClampMissing,
                                    kInfinity,
                                    kUndeclaredArithmetic,
                                    kElementType,
                                    kScaleRounding,
                                    kScaleType,
                                    kScalingOrder,
                                    kOverflowRule,
                                    kSubnormals,
                                    kZeroBlock,
                                    kAmaxHistory,
                                    kRoundingBias,
                                    kOtherFormat,
                                    kGradientDropped,
                                    kGradientClipped,
                                    kGradientNotClipped,
                                    kGradientScaled,
                                    kPartDropped,
                                    kAttributeChanged,
                                    kModeFrozen,
                                    kExclusionMissed,
                                    kHookLost,
                                    kHookRanTwice,
                                    kHookMoved,
                                    kOperandScaled,
                                    kLowPrecision,
                                    kSumCutShort,
                                    kBiasDropped,
                                    kWrongOperand,
                                    kBufferReused,
                                    kCallsMerged,
                                    kMaskRedrawn,
                                    kOptimizerSetting,
                                    kOptimizerFormula,
                                    kOptimizerStateLost,
                                    kUpdateSkipped,
                                    kZeroPoint,
                                    kScaleAxis,
                                    kGroupSize,
                                    kExtraQuantizer,
                                    kNormFolded,
                                    kBiasChanged,
                                    kOpDropped,
                                    kAdapterMerged,
                                    kSaturation,
                                    kNotRepeatable,
                                    kQuantizerNotCalled,
                                    kNotSynchronized,
                                    kGradientNotReduced,
                                    kSettingsDiffer};

}  // namespace qparity::cause
