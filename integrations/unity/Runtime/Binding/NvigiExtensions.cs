using System;
using System.Runtime.InteropServices;

// Native code reads and writes these fields.
#pragma warning disable 649

namespace Rushlight
{
    // What rushlight.h adds to NVIGI.
    static partial class Nvigi
    {
        public enum Packing : uint { None, Uncompressed, Compressed }

        public struct Progress
        {
            public uint picture;
            public JobStage stage;
            public ulong done;
            public ulong total;
            public IntPtr preview;
            public float fraction;
        }

        public struct LoadParameters
        {
            public const string TypeId = "4F93C1B7-6E08-42DA-91C5-D7280B6FA34E";
            public BaseStructure header;
            public IntPtr progressCallback;
            public IntPtr progressUserData;
        }

        public struct Lora
        {
            public IntPtr utf8Path;
            public float strength;
        }

        public struct RuntimeParameters
        {
            public const string TypeId = "6E1B0C52-7D3A-4F19-A8C4-52D90B7E31F6";
            public BaseStructure header;
            public byte literalPrompts;
            public byte previews;
            public IntPtr progressCallback;
            public IntPtr progressUserData;
            public IntPtr loras;
            public ulong numLoras;
            public IntPtr mask;
            public IntPtr controlImage;
            public float controlStrength;
            public byte circularX;
            public byte circularY;
            public long variationSeed;
            public float variationStrength;
            public float maskBlur;
            public byte invertMask;
            public byte onlyMasked;
            public uint maskPadding;
            public OutpaintMargins outpaint;
            public byte fast;
        }

        public struct FrameParameters
        {
            public const string TypeId = "3C7F52A1-94BE-4D06-8E2B-A15D7C40F983";
            public BaseStructure header;
            public byte ticked;
            public uint sliceMicroseconds;
            public uint frameMicroseconds;
        }

        public struct TextureParameters
        {
            public const string TypeId = "59E2A8C3-D017-4B7A-B346-08F9E21C7D5E";
            public BaseStructure header;
            public IntPtr utf8OutputFolder;
            public uint size;
            public Preset preset;
            public MapFileFormat format;
            public byte circularX;
            public byte circularY;
            public IntPtr utf8Name;
            public Packing packing;
        }

        public struct Texture
        {
            public IntPtr data;
            public ulong sizeInBytes;
            public uint mipLevels;
            public TexelFormat format;
            public byte srgb;
        }

        public struct Material
        {
            public BaseStructure header;
            public uint width;
            public uint height;
            public float heightScale;
            public IntPtr picture;
            public IntPtr albedo;
            public IntPtr normal;
            public IntPtr roughness;
            public IntPtr metallic;
            public IntPtr occlusion;
            public IntPtr heightMap;
            public Texture albedoTexture;
            public Texture normalTexture;
            public Texture packedTexture;
            public Texture heightTexture;
            public long seed;
            public long variationSeed;
            public IntPtr utf8Files;
            public ulong numFiles;
        }

        public struct VideoParameters
        {
            public const string TypeId = "8A41D6F2-35C9-4E70-9B18-C2E57A04D3B9";
            public BaseStructure header;
            public uint frames;
            public uint fps;
            public byte looping;
            public IntPtr endImage;
            public IntPtr frameCallback;
            public IntPtr frameUserData;
        }

        public struct Video
        {
            public BaseStructure header;
            public uint width;
            public uint height;
            public uint fps;
            public uint numFrames;
            public IntPtr frames;
            public long seed;
        }

        // The message fills the rest of the struct. Only its first byte is read with each frame's status.
        [StructLayout(LayoutKind.Sequential, Size = 1096)]
        public struct Status
        {
            public const string TypeId = "1E6D84A9-53F2-4C0B-87B3-E94A2C05D861";
            public BaseStructure header;
            public uint state;
            public uint picture;
            public JobStage stage;
            public float fraction;
            public long seed;
            public long variationSeed;
            public uint result;
            public byte message;
        }

        public struct DeviceFit
        {
            [MarshalAs(UnmanagedType.ByValTStr, SizeConst = 16)]
            public string name;
            public ulong peakBytes;
            public ulong budgetBytes;
        }

        public struct Fit
        {
            public const string TypeId = "D1067B4F-8C25-49E3-A7D1-3B90F46E2C88";
            public BaseStructure header;
            public FitMode mode;
            public float cfgScale;
            public IntPtr devices;
            public byte fits;
            public byte streamLayers;
            public byte temporalTiling;
            public uint vaeTileSize;
            [MarshalAs(UnmanagedType.ByValTStr, SizeConst = 256)]
            public string backend;
            [MarshalAs(UnmanagedType.ByValTStr, SizeConst = 256)]
            public string paramsBackend;
            public uint numDevices;
            [MarshalAs(UnmanagedType.ByValArray, SizeConst = 16)]
            public DeviceFit[] devicesUsed;
        }

        [DllImport("rushlight")]
        public static extern uint rushlightTick(IntPtr instance, uint microseconds);

        [DllImport("rushlight")]
        public static extern uint rushlightGetStatus(IntPtr instance, IntPtr status);

        [DllImport("rushlight")]
        public static extern IntPtr rushlightGetLastError();

        [DllImport("rushlight")]
        public static extern uint rushlightSetMaxVRAM(IntPtr instance, IntPtr maxVram);

        [DllImport("rushlight")]
        public static extern uint rushlightFit(PluginId plugin, IntPtr parameters, IntPtr fit);
    }
}
