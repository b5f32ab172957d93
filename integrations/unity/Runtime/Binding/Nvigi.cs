using System;
using System.Runtime.InteropServices;

// Native code reads and writes these fields.
#pragma warning disable 649

namespace Rushlight
{
    // NVIGI's part of rushlight.h. A C bool is a byte.
    static partial class Nvigi
    {
        public const uint ResultOk = 0;
        public const uint ResultBlocked = 19u << 24;
        public const uint ResultCanceled = 28u << 24;
        public const uint StateDone = 1u << 24;
        public const uint StateCancel = 2u << 24;
        public const uint StateDataPending = 3u << 24;
        public const uint StateBlocked = 64u << 24;
        public const ulong SdkVersion = 0x000100060001AB15;

        public static readonly PluginId HwiCommon = new PluginId("3126C2D9-FC19-4B27-B8DF-85BE10450A39", 0x19148C);

        public static PluginId PluginOf(Backend backend)
        {
            switch (backend)
            {
                case Backend.Cuda:
                    return new PluginId("CCCB584E-C6E3-443D-B2DD-4FFD220746C9", 0xE40A20);
                case Backend.Vulkan:
                    return new PluginId("09A11C3B-918B-4E7A-9EB5-54E6366BC06F", 0x0800E7);
                case Backend.D3D12:
                    return new PluginId("78F2B9CE-F3F9-4B8A-A562-6E4A58B08A0A", 0x2427DC);
                default:
                    return new PluginId("25791679-588A-4B81-AB9C-167B408C28EE", 0xC811B4);
            }
        }

        [StructLayout(LayoutKind.Sequential, Size = 24)]
        public struct PluginId
        {
            public Guid id;
            public uint crc24;

            public PluginId(string id, uint crc24)
            {
                this.id = new Guid(id);
                this.crc24 = crc24;
            }
        }

        public struct BaseStructure
        {
            public IntPtr next;
            public Guid type;
            public uint version;
        }

        public static BaseStructure Header(string typeId, IntPtr next = default(IntPtr), uint version = 1)
        {
            return new BaseStructure { next = next, type = new Guid(typeId), version = version };
        }

        public static T Read<T>(IntPtr address)
        {
            return Marshal.PtrToStructure<T>(address);
        }

        public struct Preferences
        {
            public const string TypeId = "1CA10965-BF8E-432B-8DA1-6716D879FB14";
            public BaseStructure header;
            public byte showConsole;
            public uint logLevel;
            public IntPtr utf8PathsToPlugins;
            public uint numPathsToPlugins;
            public IntPtr utf8PathToLogsAndData;
            public IntPtr logMessageCallback;
            public ulong flags;
            public IntPtr utf8PathToDependencies;
        }

        public struct CommonCreationParameters
        {
            public const string TypeId = "CC8CAD78-95F0-41B0-AD9C-5D6995988B23";
            public BaseStructure header;
            public int numThreads;
            public ulong vramBudgetMB;
            public IntPtr modelGUID;
            public IntPtr utf8PathToModels;
            public IntPtr utf8PathToAdditionalModels;
        }

        public struct SDVaeTilingParameters
        {
            public byte enabled;
            public byte temporalTiling;
            public int tileSizeX;
            public int tileSizeY;
            public float targetOverlap;
            public float relativeSizeX;
            public float relativeSizeY;
            public IntPtr extraTilingArgs;
        }

        public struct SDCreationParameters
        {
            public const string TypeId = "00CAAB86-E4BE-48A5-8146-427E2D9E8B64";
            public BaseStructure header;
            public int width;
            public int height;
            public int nThreads;
            public byte flashAttention;
            public IntPtr maxVRAM;
            public IntPtr backend;
            public IntPtr paramsBackend;
            public byte streamLayers;
            public byte eagerLoad;
            public byte enableMmap;
            public SDVaeTilingParameters vaeTiling;
        }

        public struct CommonCapabilitiesAndRequirements
        {
            public BaseStructure header;
            public ulong numSupportedModels;
            public IntPtr supportedModelGUIDs;
            public IntPtr supportedModelNames;
            public IntPtr modelMemoryBudgetMB;
            public uint supportedBackends;
            public IntPtr modelFlags;
        }

        public struct SDRuntimeParameters
        {
            public const string TypeId = "9521794B-B878-4E3D-89F2-887D2A123230";
            public BaseStructure header;
            public float strength;
            public int steps;
            public float cfgScale;
            public long seed;
            public int clipSkip;
            public SampleMethod sampleMethod;
            public SigmaScheduler scheduler;
            public int batchCount;
        }

        public struct CpuData
        {
            public const string TypeId = "A8197FE3-FC9B-4730-BC85-CB9F755C111C";
            public BaseStructure header;
            public IntPtr buffer;
            public ulong sizeInBytes;
        }

        public struct InferenceDataText
        {
            public const string TypeId = "15F34B49-63D3-4AE2-AF75-3DD37772DCB9";
            public BaseStructure header;
            public IntPtr utf8Text;
        }

        public struct InferenceDataImage
        {
            public const string TypeId = "05F87A5D-6F13-4DDF-B011-3B14CD35ECC9";
            public BaseStructure header;
            public IntPtr bytes;
            public int h;
            public int w;
            public int c;
        }

        public struct InferenceDataSlot
        {
            public const string TypeId = "A3560575-F9F7-4FBF-A382-22D6448C9D52";
            public BaseStructure header;
            public IntPtr key;
            public IntPtr data;
        }

        public struct InferenceDataSlotArray
        {
            public const string TypeId = "10FD9ADB-794E-4873-ACCD-AD8BD2AC00BF";
            public BaseStructure header;
            public ulong count;
            public IntPtr items;
        }

        public struct InferenceExecutionContext
        {
            public const string TypeId = "75B12C0B-5D88-48B0-8E52-D2E8B4684EDA";
            public BaseStructure header;
            public IntPtr instance;
            public IntPtr inputs;
            public IntPtr callback;
            public IntPtr runtimeParameters;
            public IntPtr callbackUserData;
            public IntPtr outputs;
        }

        public delegate uint ContextFunction(IntPtr context);
        public delegate uint CreateInstance(IntPtr parameters, out IntPtr instance);
        public delegate uint DestroyInstance(IntPtr instance);
        public delegate uint GetCapsAndRequirements(out IntPtr capabilities, IntPtr parameters);
        public delegate uint SetSchedulingMode(GpuScheduling mode);
        public delegate uint GetResults(IntPtr context, byte wait, out uint state);
        public delegate uint ReleaseResults(IntPtr context, uint state);

        public struct InferenceInstance
        {
            public BaseStructure header;
            public IntPtr data;
            public IntPtr getFeatureId;
            public IntPtr getInputSignature;
            public IntPtr getOutputSignature;
            public ContextFunction evaluate;
            public ContextFunction evaluateAsync;
            public ContextFunction cancelAsyncEvaluation;
        }

        public struct InferenceInterface
        {
            public const string TypeId = "F0038A35-EEC2-4230-811D-58C9498671BC";
            public BaseStructure header;
            public CreateInstance createInstance;
            public DestroyInstance destroyInstance;
            public GetCapsAndRequirements getCapsAndRequirements;
        }

        public struct IPolledInferenceInterface
        {
            public const string TypeId = "203A2E67-9EA2-47FC-B932-7A3965E608D4";
            public BaseStructure header;
            public GetResults getResults;
            public ReleaseResults releaseResults;
        }

        public struct IHWICommon
        {
            public const string TypeId = "425CE80B-397A-4FA3-B5BC-C6D17EEB5A26";
            public BaseStructure header;
            public SetSchedulingMode setMode;
            public IntPtr getMode;
        }

        [DllImport("rushlight")]
        public static extern uint nvigiInit(
            ref Preferences preferences, IntPtr information, ulong sdkVersion);

        [DllImport("rushlight")]
        public static extern uint nvigiShutdown();

        [DllImport("rushlight")]
        public static extern uint nvigiLoadInterface(
            PluginId plugin, ref Guid type, uint version, out IntPtr loaded, IntPtr path);

        [DllImport("rushlight")]
        public static extern uint nvigiUnloadInterface(PluginId plugin, IntPtr loaded);
    }
}
