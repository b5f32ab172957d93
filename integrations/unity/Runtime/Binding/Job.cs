using System;
using System.Collections.Generic;
using System.Runtime.InteropServices;
using System.Text;

namespace Rushlight
{
    /// <summary>
    /// Work in the background. It is polled, so no managed code is called from rushlight's threads.
    /// Disposing of it cancels it.
    /// </summary>
    public sealed class Job : IDisposable
    {
        readonly Model model;
        readonly NativeMemory native = new NativeMemory();
        IntPtr context;
        JobState state = JobState.Running;
        uint deliveredState;

        internal Job(Model model, Request request, MaterialSettings material)
        {
            this.model = model;
            context = native.Struct(new Nvigi.InferenceExecutionContext
            {
                header = Nvigi.Header(Nvigi.InferenceExecutionContext.TypeId),
                instance = model.Instance,
                inputs = Inputs(request),
                runtimeParameters = RuntimeParameters(request, material),
            });
            uint result = Nvigi.Read<Nvigi.InferenceInstance>(model.Instance).evaluateAsync(context);
            if (result != Nvigi.ResultOk)
            {
                native.Dispose();
            }
            RushlightException.Check(result, "start the job");
        }

        /// <summary>Allows one slice of work of this length, and returns at once.</summary>
        public void Tick(float milliseconds)
        {
            if (context != IntPtr.Zero)
            {
                Nvigi.rushlightTick(model.Instance, (uint)(1000 * Math.Max(0, milliseconds)));
            }
        }

        /// <summary>Never waits.</summary>
        public JobState Poll()
        {
            if (state == JobState.Running && model.Polled.getResults(context, 0, out deliveredState) == Nvigi.ResultOk)
            {
                state = StateOf(deliveredState);
            }
            return state;
        }

        /// <summary>Copies the picture, or a material's albedo, of a job that is done.</summary>
        public Picture GetPicture()
        {
            return Picture.Copy(Output("image"));
        }

        /// <summary>The textures of a material's job that is done.</summary>
        public MaterialMaps GetMaterial()
        {
            return new MaterialMaps(Nvigi.Read<Nvigi.Material>(Output("material")));
        }

        public void Dispose()
        {
            if (context == IntPtr.Zero)
            {
                return;
            }
            bool wasRunning = Poll() == JobState.Running;
            if (wasRunning)
            {
                Nvigi.Read<Nvigi.InferenceInstance>(model.Instance).cancelAsyncEvaluation(context);
                model.Polled.getResults(context, 1, out deliveredState);
                state = JobState.Cancelled;
            }
            model.Polled.releaseResults(context, deliveredState);
            native.Dispose();
            context = IntPtr.Zero;
        }

        static JobState StateOf(uint delivered)
        {
            switch (delivered)
            {
                case Nvigi.StateDone:
                    return JobState.Done;
                case Nvigi.StateBlocked:
                    return JobState.Blocked;
                case Nvigi.StateCancel:
                    return JobState.Cancelled;
                default:
                    return JobState.Failed;
            }
        }

        IntPtr Output(string key)
        {
            if (context != IntPtr.Zero && state == JobState.Done)
            {
                IntPtr address = Nvigi.Read<Nvigi.InferenceExecutionContext>(context).outputs;
                var outputs = Nvigi.Read<Nvigi.InferenceDataSlotArray>(address);
                for (int index = 0; index < (int)outputs.count; index++)
                {
                    int offset = index * Marshal.SizeOf<Nvigi.InferenceDataSlot>();
                    var slot = Nvigi.Read<Nvigi.InferenceDataSlot>(outputs.items + offset);
                    if (Marshal.PtrToStringAnsi(slot.key) == key)
                    {
                        return slot.data;
                    }
                }
            }
            throw new InvalidOperationException("the job has no " + key);
        }

        Nvigi.InferenceDataSlot TextSlot(string key, string text)
        {
            IntPtr bytes = native.Struct(new Nvigi.CpuData
            {
                header = Nvigi.Header(Nvigi.CpuData.TypeId),
                buffer = native.Utf8(text ?? ""),
                sizeInBytes = (ulong)Encoding.UTF8.GetByteCount(text ?? "") + 1,
            });
            IntPtr data = native.Struct(new Nvigi.InferenceDataText
            {
                header = Nvigi.Header(Nvigi.InferenceDataText.TypeId),
                utf8Text = bytes,
            });
            return new Nvigi.InferenceDataSlot
            {
                header = Nvigi.Header(Nvigi.InferenceDataSlot.TypeId),
                key = native.Utf8(key),
                data = data,
            };
        }

        IntPtr Inputs(Request request)
        {
            var slots = new List<Nvigi.InferenceDataSlot>
            {
                TextSlot("text", request.Prompt),
                TextSlot("negative_text", request.NegativePrompt),
            };
            return native.Struct(new Nvigi.InferenceDataSlotArray
            {
                header = Nvigi.Header(Nvigi.InferenceDataSlotArray.TypeId),
                count = (ulong)slots.Count,
                items = native.Array(slots),
            });
        }

        IntPtr RuntimeParameters(Request request, MaterialSettings material)
        {
            IntPtr chain = native.Struct(new Nvigi.FrameParameters
            {
                header = Nvigi.Header(Nvigi.FrameParameters.TypeId),
                ticked = Convert.ToByte(request.Ticked),
            });
            chain = native.Struct(new Nvigi.RuntimeParameters
            {
                header = Nvigi.Header(Nvigi.RuntimeParameters.TypeId, chain),
                literalPrompts = Convert.ToByte(request.Literal),
            });
            if (material != null)
            {
                chain = native.Struct(new Nvigi.TextureParameters
                {
                    header = Nvigi.Header(Nvigi.TextureParameters.TypeId, chain, 2),
                    size = (uint)material.Size,
                    preset = material.Preset,
                    circularX = 1,
                    circularY = 1,
                    packing = material.Compress ? 2u : 1u,
                });
            }
            return native.Struct(new Nvigi.SDRuntimeParameters
            {
                header = Nvigi.Header(Nvigi.SDRuntimeParameters.TypeId, chain),
                steps = request.Steps,
                cfgScale = request.CfgScale,
                seed = request.Seed,
                clipSkip = 1,
                sampleMethod = -1,
                scheduler = -1,
                batchCount = 1,
            });
        }
    }
}
