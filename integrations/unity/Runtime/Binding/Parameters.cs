using System;
using System.Collections.Generic;
using System.Text;

namespace Rushlight
{
    // Writes settings as the C ABI's structs. Each that takes `next` puts its struct before that chain.
    static class Parameters
    {
        public static uint Microseconds(float milliseconds)
        {
            return milliseconds > 0 ? (uint)Math.Min(1000.0 * milliseconds, uint.MaxValue) : 0;
        }

        public static IntPtr Creation(this NativeMemory native, ModelSettings settings, IntPtr next)
        {
            int cores = Environment.ProcessorCount;
            IntPtr common = native.Struct(new Nvigi.CommonCreationParameters
            {
                header = Nvigi.Header(Nvigi.CommonCreationParameters.TypeId, next),
                numThreads = 1,
                vramBudgetMB = ulong.MaxValue,
                modelGUID = native.Utf8(settings.Guid),
                utf8PathToModels = native.Utf8(settings.Repository),
            });
            return native.Struct(new Nvigi.SDCreationParameters
            {
                header = Nvigi.Header(Nvigi.SDCreationParameters.TypeId, common),
                width = settings.Width,
                height = settings.Height,
                nThreads = settings.Threads > 0 ? settings.Threads : cores - cores / 4,
                flashAttention = 1,
                maxVRAM = native.Utf8(settings.MaxVram),
                backend = native.Utf8OrNull(settings.Placement),
                paramsBackend = native.Utf8OrNull(settings.ParamsPlacement),
                streamLayers = Convert.ToByte(settings.StreamLayers),
                enableMmap = 1,
                vaeTiling = new Nvigi.SDVaeTilingParameters
                {
                    enabled = Convert.ToByte(settings.VaeTileSize > 0),
                    temporalTiling = Convert.ToByte(settings.TemporalTiling),
                    tileSizeX = settings.VaeTileSize,
                    tileSizeY = settings.VaeTileSize,
                    targetOverlap = 0.5f,
                },
            });
        }

        public static IntPtr Loading(this NativeMemory native, ProgressListener listener, IntPtr next)
        {
            return native.Struct(new Nvigi.LoadParameters
            {
                header = Nvigi.Header(Nvigi.LoadParameters.TypeId, next),
                progressCallback = ProgressListener.Function,
                progressUserData = listener.UserData,
            });
        }

        public static IntPtr Budget(this NativeMemory native, FrameShare share, bool ticked, IntPtr next)
        {
            return native.Struct(new Nvigi.FrameParameters
            {
                header = Nvigi.Header(Nvigi.FrameParameters.TypeId, next),
                ticked = Convert.ToByte(ticked),
                sliceMicroseconds = Microseconds(share.SliceMs),
                frameMicroseconds = Microseconds(share.FrameMs),
            });
        }

        public static IntPtr Runtime(this NativeMemory native, Request request, ProgressListener listener, IntPtr next)
        {
            IntPtr budget = native.Budget(request.Budget, request.Ticked, next);
            return native.Struct(new Nvigi.SDRuntimeParameters
            {
                header = Nvigi.Header(Nvigi.SDRuntimeParameters.TypeId, native.Extras(request, listener, budget)),
                strength = request.Strength,
                steps = request.Steps,
                cfgScale = request.CfgScale,
                seed = request.Seed,
                clipSkip = request.ClipSkip,
                sampleMethod = request.SampleMethod,
                scheduler = request.Scheduler,
                batchCount = request.BatchCount,
            });
        }

        public static IntPtr Material(this NativeMemory native, MaterialSettings material)
        {
            Nvigi.Packing packing = material.Pack ? Nvigi.Packing.Uncompressed : Nvigi.Packing.None;
            return native.Struct(new Nvigi.TextureParameters
            {
                header = Nvigi.Header(Nvigi.TextureParameters.TypeId, version: 2),
                utf8OutputFolder = native.Utf8OrNull(material.Folder),
                size = (uint)material.Size,
                preset = material.Preset,
                format = material.Format,
                circularX = Convert.ToByte(material.CircularX),
                circularY = Convert.ToByte(material.CircularY),
                utf8Name = native.Utf8OrNull(material.Name),
                packing = material.Compress ? Nvigi.Packing.Compressed : packing,
            });
        }

        public static IntPtr Video(this NativeMemory native, VideoSettings video)
        {
            return native.Struct(new Nvigi.VideoParameters
            {
                header = Nvigi.Header(Nvigi.VideoParameters.TypeId),
                frames = (uint)video.Frames,
                fps = (uint)video.Fps,
                looping = Convert.ToByte(video.Looping),
                endImage = native.Image(video.EndImage),
            });
        }

        public static IntPtr Inputs(this NativeMemory native, Request request)
        {
            var slots = new List<Nvigi.InferenceDataSlot>
            {
                native.Slot("text", native.Text(request.Prompt ?? "")),
                native.Slot("negative_text", native.Text(request.NegativePrompt ?? "")),
            };
            if (request.Image != null)
            {
                slots.Add(native.Slot("image", native.Image(request.Image)));
            }
            return native.Struct(new Nvigi.InferenceDataSlotArray
            {
                header = Nvigi.Header(Nvigi.InferenceDataSlotArray.TypeId),
                count = (ulong)slots.Count,
                items = native.Array(slots),
            });
        }

        static IntPtr Extras(this NativeMemory native, Request request, ProgressListener listener, IntPtr next)
        {
            List<Nvigi.Lora> loras = request.Loras.ConvertAll(
                lora => new Nvigi.Lora { utf8Path = native.Utf8(lora.Path), strength = lora.Strength });
            return native.Struct(new Nvigi.RuntimeParameters
            {
                header = Nvigi.Header(Nvigi.RuntimeParameters.TypeId, next, 2),
                literalPrompts = Convert.ToByte(request.Literal),
                previews = Convert.ToByte(request.Previews),
                progressCallback = listener == null ? IntPtr.Zero : ProgressListener.Function,
                progressUserData = listener == null ? IntPtr.Zero : listener.UserData,
                loras = native.Array(loras),
                numLoras = (ulong)loras.Count,
                mask = native.Image(request.Mask),
                controlImage = native.Image(request.ControlImage),
                controlStrength = request.ControlStrength,
                circularX = Convert.ToByte(request.CircularX),
                circularY = Convert.ToByte(request.CircularY),
                variationSeed = request.VariationSeed,
                variationStrength = request.VariationStrength,
                maskBlur = request.MaskBlur,
                invertMask = Convert.ToByte(request.InvertMask),
                onlyMasked = Convert.ToByte(request.OnlyMasked),
                maskPadding = (uint)request.MaskPadding,
                outpaint = request.Outpaint,
                fast = Convert.ToByte(request.Fast),
            });
        }

        static Nvigi.InferenceDataSlot Slot(this NativeMemory native, string key, IntPtr data)
        {
            return new Nvigi.InferenceDataSlot
            {
                header = Nvigi.Header(Nvigi.InferenceDataSlot.TypeId),
                key = native.Utf8(key),
                data = data,
            };
        }

        static IntPtr Text(this NativeMemory native, string text)
        {
            return native.Struct(new Nvigi.InferenceDataText
            {
                header = Nvigi.Header(Nvigi.InferenceDataText.TypeId),
                utf8Text = native.CpuData(Encoding.UTF8.GetBytes(text + "\0")),
            });
        }

        static IntPtr Image(this NativeMemory native, Picture picture)
        {
            if (picture == null)
            {
                return IntPtr.Zero;
            }
            // The library would take it for no picture at all.
            if (picture.Pixels == null || picture.Pixels.Length == 0)
            {
                throw new ArgumentException("a picture has no pixels");
            }
            return native.Struct(new Nvigi.InferenceDataImage
            {
                header = Nvigi.Header(Nvigi.InferenceDataImage.TypeId),
                bytes = native.CpuData(picture.Pixels),
                h = picture.Height,
                w = picture.Width,
                c = picture.Channels,
            });
        }

        static IntPtr CpuData(this NativeMemory native, byte[] bytes)
        {
            return native.Struct(new Nvigi.CpuData
            {
                header = Nvigi.Header(Nvigi.CpuData.TypeId),
                buffer = native.Bytes(bytes),
                sizeInBytes = (ulong)bytes.Length,
            });
        }
    }
}
