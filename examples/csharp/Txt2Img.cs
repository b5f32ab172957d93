// Generates an image through P/Invoke, and writes it as a PPM file. It needs no `unsafe`, and
// nothing newer than C# 7. It polls, as a Unity script would from Update, so no managed code is
// called from rushlight's threads.
//
//   Txt2Img REPOSITORY GUID PROMPT OUTPUT.ppm
using System;
using System.Collections.Generic;
using System.IO;
using System.Runtime.InteropServices;
using System.Text;
using System.Threading;

// The parts of rushlight.h that this program uses. A C bool is a byte.
static class Nvigi
{
    public const uint ResultOk = 0;
    public const uint ResultNotReady = 13u << 24;
    public const uint StateDone = 1u << 24;
    public const ulong SdkVersion = 0x000100060001AB15;

    public static readonly PluginId CpuPlugin = new PluginId
    {
        id = new Guid("25791679-588A-4B81-AB9C-167B408C28EE"),
        crc24 = 0xC811B4,
    };

    [StructLayout(LayoutKind.Sequential, Size = 24)]
    public struct PluginId
    {
        public Guid id;
        public uint crc24;
    }

    public struct BaseStructure
    {
        public IntPtr next;
        public Guid type;
        public uint version;
    }

    // The start of a version 1 struct.
    public static BaseStructure Header(string typeId, IntPtr next = default(IntPtr))
    {
        return new BaseStructure { next = next, type = new Guid(typeId), version = 1 };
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

    public struct SDRuntimeParameters
    {
        public const string TypeId = "9521794B-B878-4E3D-89F2-887D2A123230";
        public BaseStructure header;
        public float strength;
        public int steps;
        public float cfgScale;
        public long seed;
        public int clipSkip;
        public int sampleMethod;
        public int scheduler;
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
        public IntPtr getCapsAndRequirements;
    }

    public struct IPolledInferenceInterface
    {
        public const string TypeId = "203A2E67-9EA2-47FC-B932-7A3965E608D4";
        public BaseStructure header;
        public GetResults getResults;
        public ReleaseResults releaseResults;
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

// Unmanaged copies, which the garbage collector does not move. They live until Dispose.
sealed class NativeMemory : IDisposable
{
    readonly List<IntPtr> blocks = new List<IntPtr>();

    IntPtr Allocate(int size)
    {
        IntPtr block = Marshal.AllocHGlobal(size);
        blocks.Add(block);
        return block;
    }

    public IntPtr Struct<T>(T value)
    {
        IntPtr block = Allocate(Marshal.SizeOf<T>());
        Marshal.StructureToPtr(value, block, false);
        return block;
    }

    public IntPtr Utf8(string text)
    {
        byte[] bytes = Encoding.UTF8.GetBytes(text + "\0");
        IntPtr block = Allocate(bytes.Length);
        Marshal.Copy(bytes, 0, block, bytes.Length);
        return block;
    }

    public void Dispose()
    {
        blocks.ForEach(Marshal.FreeHGlobal);
    }
}

static class Txt2Img
{
    static void Check(uint result)
    {
        if (result != Nvigi.ResultOk)
        {
            throw new InvalidOperationException("rushlight gave result " + (result >> 24));
        }
    }

    static T Read<T>(IntPtr address)
    {
        return Marshal.PtrToStructure<T>(address);
    }

    static IntPtr LoadInterface(string typeId)
    {
        var type = new Guid(typeId);
        IntPtr loaded;
        Check(Nvigi.nvigiLoadInterface(Nvigi.CpuPlugin, ref type, 1, out loaded, IntPtr.Zero));
        return loaded;
    }

    static IntPtr CreationParameters(NativeMemory native, string repository, string guid)
    {
        IntPtr common = native.Struct(new Nvigi.CommonCreationParameters
        {
            header = Nvigi.Header(Nvigi.CommonCreationParameters.TypeId),
            numThreads = -1,
            vramBudgetMB = ulong.MaxValue,
            modelGUID = native.Utf8(guid),
            utf8PathToModels = native.Utf8(repository),
        });
        return native.Struct(new Nvigi.SDCreationParameters
        {
            header = Nvigi.Header(Nvigi.SDCreationParameters.TypeId, common),
            width = 256,
            height = 256,
            nThreads = 1,
            flashAttention = 1,
            enableMmap = 1,
        });
    }

    static IntPtr Inputs(NativeMemory native, string prompt)
    {
        IntPtr bytes = native.Struct(new Nvigi.CpuData
        {
            header = Nvigi.Header(Nvigi.CpuData.TypeId),
            buffer = native.Utf8(prompt),
            sizeInBytes = (ulong)Encoding.UTF8.GetByteCount(prompt) + 1,
        });
        IntPtr text = native.Struct(new Nvigi.InferenceDataText
        {
            header = Nvigi.Header(Nvigi.InferenceDataText.TypeId),
            utf8Text = bytes,
        });
        IntPtr slot = native.Struct(new Nvigi.InferenceDataSlot
        {
            header = Nvigi.Header(Nvigi.InferenceDataSlot.TypeId),
            key = native.Utf8("text"),
            data = text,
        });
        return native.Struct(new Nvigi.InferenceDataSlotArray
        {
            header = Nvigi.Header(Nvigi.InferenceDataSlotArray.TypeId),
            count = 1,
            items = slot,
        });
    }

    static IntPtr ExecutionContext(NativeMemory native, IntPtr instance, string prompt)
    {
        IntPtr runtime = native.Struct(new Nvigi.SDRuntimeParameters
        {
            header = Nvigi.Header(Nvigi.SDRuntimeParameters.TypeId),
            steps = 8,
            cfgScale = 1,
            seed = 42,
            clipSkip = 1,
            sampleMethod = -1,
            scheduler = -1,
            batchCount = 1,
        });
        return native.Struct(new Nvigi.InferenceExecutionContext
        {
            header = Nvigi.Header(Nvigi.InferenceExecutionContext.TypeId),
            instance = instance,
            inputs = Inputs(native, prompt),
            runtimeParameters = runtime,
        });
    }

    // In Unity, the pixels would go to Texture2D.LoadRawTextureData.
    static void SavePpm(IntPtr contextAddress, string path)
    {
        var context = Read<Nvigi.InferenceExecutionContext>(contextAddress);
        var outputs = Read<Nvigi.InferenceDataSlotArray>(context.outputs);
        var slot = Read<Nvigi.InferenceDataSlot>(outputs.items);
        var image = Read<Nvigi.InferenceDataImage>(slot.data);
        var pixels = Read<Nvigi.CpuData>(image.bytes);

        int length = image.w * image.h * image.c;
        byte[] header = Encoding.ASCII.GetBytes("P6\n" + image.w + " " + image.h + "\n255\n");
        byte[] file = new byte[header.Length + length];
        header.CopyTo(file, 0);
        Marshal.Copy(pixels.buffer, file, header.Length, length);
        File.WriteAllBytes(path, file);
    }

    // Polls until the job ends, and saves its image. Returns whether it succeeded.
    static bool WaitAndSave(Nvigi.IPolledInferenceInterface polled, IntPtr context, string path)
    {
        uint state;
        while (polled.getResults(context, 0, out state) == Nvigi.ResultNotReady)
        {
            Thread.Sleep(16);
        }
        if (state == Nvigi.StateDone)
        {
            SavePpm(context, path);
        }
        Check(polled.releaseResults(context, state));
        return state == Nvigi.StateDone;
    }

    static int Main(string[] args)
    {
        if (args.Length != 4)
        {
            Console.Error.WriteLine("usage: Txt2Img REPOSITORY GUID PROMPT OUTPUT.ppm");
            return 2;
        }
        string repository = args[0];
        string guid = args[1];
        string prompt = args[2];
        string outputPath = args[3];

        var preferences = new Nvigi.Preferences
        {
            header = Nvigi.Header(Nvigi.Preferences.TypeId),
            showConsole = 1,
            logLevel = 1,
        };
        Check(Nvigi.nvigiInit(ref preferences, IntPtr.Zero, Nvigi.SdkVersion));
        IntPtr inferenceAddress = LoadInterface(Nvigi.InferenceInterface.TypeId);
        IntPtr polledAddress = LoadInterface(Nvigi.IPolledInferenceInterface.TypeId);
        var inference = Read<Nvigi.InferenceInterface>(inferenceAddress);
        var polled = Read<Nvigi.IPolledInferenceInterface>(polledAddress);
        var native = new NativeMemory();
        IntPtr instance = IntPtr.Zero;
        try
        {
            IntPtr parameters = CreationParameters(native, repository, guid);
            Check(inference.createInstance(parameters, out instance));
            IntPtr context = ExecutionContext(native, instance, prompt);
            Check(Read<Nvigi.InferenceInstance>(instance).evaluateAsync(context));
            return WaitAndSave(polled, context, outputPath) ? 0 : 1;
        }
        finally
        {
            // The instance goes first, since a job may still be reading its context.
            inference.destroyInstance(instance);
            native.Dispose();
            Nvigi.nvigiUnloadInterface(Nvigi.CpuPlugin, polledAddress);
            Nvigi.nvigiUnloadInterface(Nvigi.CpuPlugin, inferenceAddress);
            Nvigi.nvigiShutdown();
        }
    }
}
