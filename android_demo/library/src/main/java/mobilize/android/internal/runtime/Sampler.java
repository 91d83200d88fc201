package mobilize.android.internal.runtime;

import java.util.Objects;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.bundle.Bundle;

/** How tokens are chosen. It is fixed for the life of one of the runtime's conversations. */
public final class Sampler {
    final int topK;
    final float topP;
    final float temperature;
    /** Null for a random one, and for a greedy sampler. */
    public final Integer seed;

    /** The bundle's sampler, with each setting that isn't null in place of its own. 0 makes it greedy. */
    public Sampler(Bundle bundle, Double temperature, Double topP, Integer topK, Integer seed) {
        boolean greedy = (temperature != null && temperature == 0) || (topP != null && topP == 0);
        // With a greedy bundle's top-k of 1, a temperature or a top-p would change nothing, so either raises it.
        int usual = bundle.topK > 1 ? bundle.topK : temperature == null && topP == null ? 1 : Shared.SAMPLING_TOP_K;
        this.topK = greedy ? 1 : topK == null ? usual : topK;
        this.topP = greedy || topP == null ? bundle.topP : topP.floatValue();
        this.temperature = greedy || temperature == null ? bundle.temperature : temperature.floatValue();
        // A workaround: the runtime's generator gives the same numbers for the seeds 0 and 1.
        this.seed = seed == null || this.topK == 1 ? null : (Integer) (seed == 1 ? Shared.SEED_FOR_1 : seed);
    }

    public static Sampler greedy(Bundle bundle) {
        return new Sampler(bundle, 0.0, null, null, null);
    }

    public boolean isSameAs(Sampler other) {
        boolean alike = topK == other.topK && topP == other.topP && temperature == other.temperature;
        return alike && Objects.equals(seed, other.seed);
    }
}
