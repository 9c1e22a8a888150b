# shellcheck shell=sh
# Runs in a command's login shell, once the profile has. Its variables are gone afterwards.

# A profile may set PATH afresh, and drop the image's. That goes back in, behind what the profile put first.
if [ -n "${TORPOR_PATH-}" ]; then
    case :$PATH: in *:"$TORPOR_PATH":*) ;; *)
        torpor_first='' torpor_last='' torpor_past='' torpor_rest=$PATH:
        while [ -n "$torpor_rest" ]; do
            torpor_dir=${torpor_rest%%:*}
            torpor_rest=${torpor_rest#*:}
            case $torpor_dir in /usr/local/sbin | /usr/local/bin | /usr/sbin | /usr/bin | /sbin | /bin) torpor_past=1 ;; esac
            if [ -z "$torpor_past" ]; then
                torpor_first=$torpor_first$torpor_dir:
            else
                case :$TORPOR_PATH: in *:"$torpor_dir":*) ;; *) torpor_last=$torpor_last:$torpor_dir ;; esac
            fi
        done
        PATH=$torpor_first$TORPOR_PATH$torpor_last
        ;;
    esac
fi

# shellcheck disable=SC3013 # Every sh that Linux has knows -ef.
[ . -ef "${TORPOR_CWD-.}" ] || command cd "$TORPOR_CWD" || exit

# The caller's variables win. A shell refuses to set a few of its own.
while [ "${TORPOR_COUNT-0}" -gt 0 ]; do
    TORPOR_COUNT=$((TORPOR_COUNT - 1))
    eval "command export \"\$TORPOR_$TORPOR_COUNT\" 2>/dev/null || :; unset TORPOR_$TORPOR_COUNT"
done
unset TORPOR_SETUP TORPOR_PATH TORPOR_CWD TORPOR_COUNT torpor_first torpor_last torpor_past torpor_rest torpor_dir
