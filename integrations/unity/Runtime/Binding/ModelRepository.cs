using System;
using System.Collections.Generic;
using System.Linq;
using System.Runtime.InteropServices;

namespace Rushlight
{
    [Flags]
    public enum ModelFlags : uint
    {
        RequiresDownload = 1,
        TextToImage = 1 << 24,
        ImageToImage = 2 << 24,
        MaterialMaps = 4 << 24,
        ReferenceImageEditing = 8 << 24,
    }

    public sealed class ModelCard
    {
        public string Guid;
        public string Name;
        public long VramMB;
        public ModelFlags Flags;
    }

    public enum FitMode : uint { TextToPicture, PictureToPicture, Controlled }

    /// <summary>The requests to plan for.</summary>
    public sealed class FitQuery
    {
        public FitMode Mode = FitMode.TextToPicture;
        public float CfgScale = 1;
        /// <summary>Empty for this machine, or another's free GiB, as in "cuda0=8,cpu=32".</summary>
        public string Devices = "";
        public VideoSettings Video;
    }

    /// <summary>A placement, in the terms of <see cref="ModelSettings"/>.</summary>
    public sealed class FitPlan
    {
        /// <summary>If it is false, this is what comes closest.</summary>
        public bool Fits;
        public string Placement;
        public string ParamsPlacement;
        public bool StreamLayers;
        public int VaeTileSize;
        public bool TemporalTiling;
        /// <summary>By the device's name.</summary>
        public Dictionary<string, ulong> PeakBytes;
        public Dictionary<string, ulong> BudgetBytes;
    }

    /// <summary>What can be asked without loading a model.</summary>
    public static class ModelRepository
    {
        /// <summary>The models in a folder. It throws if this machine cannot use the back end.</summary>
        public static List<ModelCard> List(string repository, Backend backend = Backend.Cpu)
        {
            var settings = new ModelSettings { Repository = repository, Guid = null };
            using (var plugin = new Plugin(Nvigi.PluginOf(backend)))
            using (var native = new NativeMemory())
            {
                var inference = plugin.Load<Nvigi.InferenceInterface>(Nvigi.InferenceInterface.TypeId);
                // The list lasts until the next query.
                lock (Plugin.CoreLock)
                {
                    IntPtr parameters = native.Creation(settings, IntPtr.Zero);
                    uint result = inference.getCapsAndRequirements(out IntPtr address, parameters);
                    RushlightException.Check(result, "list the models");
                    var models = Nvigi.Read<Nvigi.CommonCapabilitiesAndRequirements>(address);
                    var indexes = Enumerable.Range(0, (int)models.numSupportedModels);
                    return indexes.Select(index => ReadCard(models, index)).ToList();
                }
            }
        }

        /// <summary>Plans the model that these settings would load.</summary>
        public static FitPlan Fit(ModelSettings settings, FitQuery query)
        {
            Nvigi.PluginId id = Nvigi.PluginOf(settings.Backend);
            using (new Plugin(id))
            using (var native = new NativeMemory())
            {
                IntPtr video = query.Video == null ? IntPtr.Zero : native.Video(query.Video);
                IntPtr address = native.Struct(new Nvigi.Fit
                {
                    header = Nvigi.Header(Nvigi.Fit.TypeId),
                    mode = query.Mode,
                    cfgScale = query.CfgScale,
                    devices = native.Utf8OrNull(query.Devices),
                    devicesUsed = new Nvigi.DeviceFit[16],
                });
                uint result = Nvigi.rushlightFit(id, native.Creation(settings, video), address);
                var fit = Nvigi.Read<Nvigi.Fit>(address);
                // A plan that does not fit is a failure in C.
                if (fit.numDevices == 0)
                {
                    RushlightException.Check(result, "plan the model " + settings.Guid);
                }
                return ReadPlan(fit);
            }
        }

        static ModelCard ReadCard(Nvigi.CommonCapabilitiesAndRequirements models, int index)
        {
            return new ModelCard
            {
                Guid = NativeMemory.ReadUtf8(models.supportedModelGUIDs, index),
                Name = NativeMemory.ReadUtf8(models.supportedModelNames, index),
                VramMB = Marshal.ReadInt64(models.modelMemoryBudgetMB, index * sizeof(long)),
                Flags = (ModelFlags)Marshal.ReadInt32(models.modelFlags, index * sizeof(int)),
            };
        }

        static FitPlan ReadPlan(Nvigi.Fit fit)
        {
            List<Nvigi.DeviceFit> devices = fit.devicesUsed.Take((int)fit.numDevices).ToList();
            return new FitPlan
            {
                Fits = fit.fits != 0,
                Placement = fit.backend,
                ParamsPlacement = fit.paramsBackend,
                StreamLayers = fit.streamLayers != 0,
                VaeTileSize = (int)fit.vaeTileSize,
                TemporalTiling = fit.temporalTiling != 0,
                PeakBytes = devices.ToDictionary(device => device.name, device => device.peakBytes),
                BudgetBytes = devices.ToDictionary(device => device.name, device => device.budgetBytes),
            };
        }
    }
}
