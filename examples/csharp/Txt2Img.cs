// Makes a picture through P/Invoke, and writes it as a PPM file. It needs no `unsafe`, and nothing newer than C# 7.
// It polls, as a Unity script would from Update, so no managed code is called from rushlight's threads.
//
//   Txt2Img REPOSITORY GUID PROMPT OUTPUT.ppm
using System;
using System.Collections.Generic;
using System.IO;
using System.Runtime.InteropServices;
using System.Text;
using System.Threading;

// The structs of rushlight.h that this program uses. A C bool is a byte.
static class Nvigi
{
    public const uint Ok = 0, NotReady = 13u << 24, Done = 1u << 24;
    public const ulong SdkVersion = 0x000100060001AB15;

    [StructLayout(LayoutKind.Sequential, Size = 24)]
    public struct PluginId { public Guid id; public uint crc24; }
    public static readonly PluginId Cpu = new PluginId { id = new Guid("25791679-588A-4B81-AB9C-167B408C28EE"), crc24 = 0xC811B4 };
    public static readonly Guid Inference = new Guid("F0038A35-EEC2-4230-811D-58C9498671BC");
    public static readonly Guid Polled = new Guid("203A2E67-9EA2-47FC-B932-7A3965E608D4");

    public struct Base { public IntPtr next; public Guid type; public uint version; }
    public static Base Head(string type, IntPtr next = default(IntPtr)) { return new Base { next = next, type = new Guid(type), version = 1 }; }

    public struct Preferences { public Base head; public byte showConsole; public uint logLevel; public IntPtr paths; public uint numPaths; public IntPtr logFolder, logCallback; public ulong flags; public IntPtr dependencies; }
    public struct Common { public Base head; public int numThreads; public ulong vramBudgetMB; public IntPtr modelGUID, utf8PathToModels, additionalModels; }
    public struct Tiling { public byte enabled, temporal; public int tileSizeX, tileSizeY; public float targetOverlap, relativeSizeX, relativeSizeY; public IntPtr extra; }
    public struct Creation { public Base head; public int width, height, nThreads; public byte flashAttention; public IntPtr maxVRAM, backend, paramsBackend; public byte streamLayers, eagerLoad, enableMmap; public Tiling vaeTiling; }
    public struct Runtime { public Base head; public float strength; public int steps; public float cfgScale; public long seed; public int clipSkip, sampleMethod, scheduler, batchCount; }
    public struct CpuData { public Base head; public IntPtr buffer; public ulong sizeInBytes; }
    public struct Text { public Base head; public IntPtr utf8Text; }
    public struct Image { public Base head; public IntPtr bytes; public int h, w, c; }
    public struct Slot { public Base head; public IntPtr key, data; }
    public struct Slots { public Base head; public ulong count; public IntPtr items; }
    public struct Context { public Base head; public IntPtr instance, inputs, callback, runtimeParameters, callbackUserData, outputs; }

    public delegate uint Call(IntPtr argument);
    public delegate uint Create(IntPtr parameters, out IntPtr instance);
    public delegate uint GetResults(IntPtr context, byte wait, out uint state);
    public delegate uint ReleaseResults(IntPtr context, uint state);
    public struct Instance { public Base head; public IntPtr data, getFeatureId, getInputSignature, getOutputSignature; public Call evaluate, evaluateAsync, cancelAsyncEvaluation; }
    public struct Plugin { public Base head; public Create createInstance; public Call destroyInstance; public IntPtr getCapsAndRequirements; }
    public struct Poller { public Base head; public GetResults getResults; public ReleaseResults releaseResults; }

    [DllImport("rushlight")] public static extern uint nvigiInit(ref Preferences preferences, IntPtr information, ulong sdkVersion);
    [DllImport("rushlight")] public static extern uint nvigiShutdown();
    [DllImport("rushlight")] public static extern uint nvigiLoadInterface(PluginId plugin, ref Guid type, uint version, out IntPtr loaded, IntPtr path);
    [DllImport("rushlight")] public static extern uint nvigiUnloadInterface(PluginId plugin, IntPtr loaded);
}

// Copies that the garbage collector does not move, which live until it is disposed of.
sealed class NativeMemory : IDisposable
{
    readonly List<IntPtr> blocks = new List<IntPtr>();

    IntPtr Allocate(int size) { blocks.Add(Marshal.AllocHGlobal(size)); return blocks[blocks.Count - 1]; }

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

    public void Dispose() { blocks.ForEach(Marshal.FreeHGlobal); }
}

static class Txt2Img
{
    static void Check(uint result) { if (result != Nvigi.Ok) throw new InvalidOperationException("rushlight gave result " + (result >> 24)); }

    static T Read<T>(IntPtr address) { return Marshal.PtrToStructure<T>(address); }

    static IntPtr Load(Guid type)
    {
        IntPtr loaded;
        Check(Nvigi.nvigiLoadInterface(Nvigi.Cpu, ref type, 1, out loaded, IntPtr.Zero));
        return loaded;
    }

    static IntPtr Creation(NativeMemory native, string repository, string guid)
    {
        IntPtr common = native.Struct(new Nvigi.Common {
            head = Nvigi.Head("CC8CAD78-95F0-41B0-AD9C-5D6995988B23"), numThreads = -1, vramBudgetMB = ulong.MaxValue,
            modelGUID = native.Utf8(guid), utf8PathToModels = native.Utf8(repository) });
        return native.Struct(new Nvigi.Creation {
            head = Nvigi.Head("00CAAB86-E4BE-48A5-8146-427E2D9E8B64", common), width = 256, height = 256, nThreads = 1, flashAttention = 1, enableMmap = 1 });
    }

    static IntPtr Context(NativeMemory native, IntPtr instance, string prompt)
    {
        IntPtr bytes = native.Struct(new Nvigi.CpuData {
            head = Nvigi.Head("A8197FE3-FC9B-4730-BC85-CB9F755C111C"), buffer = native.Utf8(prompt), sizeInBytes = (ulong)Encoding.UTF8.GetByteCount(prompt) + 1 });
        IntPtr text = native.Struct(new Nvigi.Text { head = Nvigi.Head("15F34B49-63D3-4AE2-AF75-3DD37772DCB9"), utf8Text = bytes });
        IntPtr slot = native.Struct(new Nvigi.Slot { head = Nvigi.Head("A3560575-F9F7-4FBF-A382-22D6448C9D52"), key = native.Utf8("text"), data = text });
        IntPtr inputs = native.Struct(new Nvigi.Slots { head = Nvigi.Head("10FD9ADB-794E-4873-ACCD-AD8BD2AC00BF"), count = 1, items = slot });
        IntPtr runtime = native.Struct(new Nvigi.Runtime {
            head = Nvigi.Head("9521794B-B878-4E3D-89F2-887D2A123230"), steps = 8, cfgScale = 1, seed = 42, clipSkip = 1, sampleMethod = -1, scheduler = -1, batchCount = 1 });
        return native.Struct(new Nvigi.Context {
            head = Nvigi.Head("75B12C0B-5D88-48B0-8E52-D2E8B4684EDA"), instance = instance, inputs = inputs, runtimeParameters = runtime });
    }

    // In Unity, these bytes would go to Texture2D.LoadRawTextureData.
    static void Save(IntPtr context, string path)
    {
        var image = Read<Nvigi.Image>(Read<Nvigi.Slot>(Read<Nvigi.Slots>(Read<Nvigi.Context>(context).outputs).items).data);
        byte[] header = Encoding.ASCII.GetBytes("P6\n" + image.w + " " + image.h + "\n255\n");
        byte[] file = new byte[header.Length + image.w * image.h * image.c];
        header.CopyTo(file, 0);
        Marshal.Copy(Read<Nvigi.CpuData>(image.bytes).buffer, file, header.Length, file.Length - header.Length);
        File.WriteAllBytes(path, file);
    }

    static int Main(string[] words)
    {
        if (words.Length != 4) { Console.Error.WriteLine("usage: Txt2Img REPOSITORY GUID PROMPT OUTPUT.ppm"); return 2; }
        var preferences = new Nvigi.Preferences { head = Nvigi.Head("1CA10965-BF8E-432B-8DA1-6716D879FB14"), showConsole = 1, logLevel = 1 };
        Check(Nvigi.nvigiInit(ref preferences, IntPtr.Zero, Nvigi.SdkVersion));
        IntPtr inference = Load(Nvigi.Inference), polled = Load(Nvigi.Polled), instance = IntPtr.Zero;
        var plugin = Read<Nvigi.Plugin>(inference);
        var poller = Read<Nvigi.Poller>(polled);
        var native = new NativeMemory();
        try
        {
            Check(plugin.createInstance(Creation(native, words[0], words[1]), out instance));
            IntPtr context = Context(native, instance, words[2]);
            Check(Read<Nvigi.Instance>(instance).evaluateAsync(context));
            uint state;
            while (poller.getResults(context, 0, out state) == Nvigi.NotReady) Thread.Sleep(16);
            if (state == Nvigi.Done) Save(context, words[3]);
            Check(poller.releaseResults(context, state));
            return state == Nvigi.Done ? 0 : 1;
        }
        finally
        {
            // The instance goes first, since a job may still be reading its context.
            plugin.destroyInstance(instance);
            native.Dispose();
            Nvigi.nvigiUnloadInterface(Nvigi.Cpu, polled);
            Nvigi.nvigiUnloadInterface(Nvigi.Cpu, inference);
            Nvigi.nvigiShutdown();
        }
    }
}
